"""The KV cache: what the present weights give for each prefix so far, so that none comes twice."""

from collections.abc import Callable

import torch
from torch import Tensor

from guessgym_train.engine.tree.activations import ActivationCache
from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.layers import TreePass
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.trie import PrefixTree

Forward = Callable[[TreeModel, PrefixTree, TreePass], Tensor]


class KVCache:
    """It also keeps each node's last hidden state, for the head."""

    def __init__(self, model: TreeModel, forward: Forward, recording: ActivationCache | None):
        self.model, self._forward = model, forward
        self.clear()
        self.recording = recording

    def clear(self) -> None:
        self.tree, self._buffers, self.hidden = PrefixTree(), NodeBuffers(), torch.empty(0)
        self.recording = None

    @torch.inference_mode()
    def compute(self) -> None:
        """One pass, over the nodes that were added to `tree` since the last."""
        if self.recording and len(self.tree) > self.recording.capacity:
            self.recording.release()
            self.recording = None
        if self.tree.pending:
            plan = AttentionPlan(self.tree, self._buffers, self.model.device)
            hidden = self._forward(self.model, self.tree, TreePass(plan, self.recording))
            self.hidden = self._buffers.extend("hidden", [hidden], len(self.tree))
