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
    """It also keeps each node's last hidden state, and so can give the logits of any."""

    def __init__(self, model: TreeModel, forward: Forward, recording: ActivationCache | None):
        self.model, self._forward = model, forward
        self.clear()
        self.recording = recording

    def clear(self) -> None:
        self.tree, self._buffers, self._hidden = PrefixTree(), NodeBuffers(), torch.empty(0)
        self.recording = None

    @torch.inference_mode()
    def compute(self, long_replies: bool = False) -> None:
        """One pass, over the nodes that were added to `tree` since the last."""
        if self.recording and len(self.tree) > self.recording.capacity:
            self.recording = None
        if paths := self.tree.take_pending():
            plan = AttentionPlan(paths, len(self.tree), self._buffers, self.model.device)
            context = TreePass(plan, self.recording, long_replies=long_replies)
            hidden = self._forward(self.model, self.tree, context)
            self._hidden = self._buffers.extend("hidden", [hidden], len(self.tree))

    @torch.inference_mode()
    def logits(self, nodes: list[int], tokens: list[int] | None = None) -> Tensor:
        return self.model.logits(self._hidden[nodes], tokens)
