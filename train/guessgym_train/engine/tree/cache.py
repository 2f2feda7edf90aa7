"""The KV cache: what the present weights give for each prefix so far, so that none comes twice."""

from collections.abc import Callable

import torch
from torch import Tensor

from guessgym_train.engine.tree.activations import ActivationCache
from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.tree_pass import TreePass
from guessgym_train.engine.tree.trie import PrefixTree

Forward = Callable[[TreeModel, TreePass], Tensor]  # It returns the last hidden states.

# The cache is emptied once it has this many token budgets of nodes. A cached node keeps only its
# keys and values, so many more fit than in a tree for the update.
HISTORY_BUDGETS = 8


class KVCache:
    """A tree of prefixes, with each node's keys and values, and its last hidden state."""

    def __init__(
        self, model: TreeModel, forward: Forward, recording: ActivationCache | None = None
    ) -> None:
        """With a `recording`, the passes also keep their activations there, while they fit."""
        self.model = model
        self._forward = forward
        self.clear()
        self.recording = recording

    def clear(self) -> None:
        """Forget all nodes, and record no more."""
        self.tree = PrefixTree()
        self.hidden = torch.empty(0)
        self.recording = None
        self._buffers = NodeBuffers()

    def make_room(self, token_budget: int) -> None:
        """Forget all nodes if there are too many. Paths into the tree are then void."""
        if len(self.tree) > HISTORY_BUDGETS * token_budget:
            self.clear()

    @torch.inference_mode()
    def compute(self) -> None:
        """Run one pass, over the nodes that were added to `tree` since the last."""
        if self.recording and len(self.tree) > self.recording.capacity:
            self.recording.release()
            self.recording = None
        if self.tree.pending:
            tree_pass = TreePass(self.tree, self._buffers, self.model.device, self.recording)
            hidden = self._forward(self.model, tree_pass)
            self.hidden = self._buffers.extend("hidden", [hidden], len(self.tree))
