"""Which nodes of a prefix tree one pass computes, and what each of them attends to."""

import torch
from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.kernels.queries import Queries
from guessgym_train.engine.tree.trie import PrefixTree


class AttentionPlan(Queries):
    """A tree's pending nodes as queries, with the cache of the other nodes' keys and values.

    A pass with no cache is one for the update, and covers the whole tree.
    """

    def __init__(
        self, tree: PrefixTree, kv_cache: NodeBuffers | None, device: torch.device
    ) -> None:
        super().__init__(tree.take_pending(), tree.parents, kv_cache is None, device)
        self._kv_cache = kv_cache

    def pairs(self, layer: object, keys: Tensor, values: Tensor) -> Tensor:
        """Cache this pass's keys and values, and return all nodes × heads × (key, value)."""
        if self._kv_cache:
            return self._kv_cache.extend(layer, [keys, values], self.total)
        return torch.cat([keys, values], dim=-1)
