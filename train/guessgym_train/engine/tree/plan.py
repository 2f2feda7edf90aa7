"""Which nodes of a prefix tree one pass computes, and what each of them attends to."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.kernels.blocks import Blocks
from guessgym_train.engine.tree.kernels.compiled import Ranks
from guessgym_train.engine.tree.trie import PrefixTree


class AttentionPlan:
    def __init__(self, tree: PrefixTree, kv_cache: NodeBuffers | None, device: torch.device):
        """For the tree's pending nodes, which are the last of its `total`. `paths` lead to them."""
        self.paths, self.total, self._kv_cache = tree.take_pending(), len(tree), kv_cache
        self._parents, self._device = np.array(tree.parents), device

    def pairs(self, layer: object, keys: Tensor, values: Tensor) -> Tensor:
        """Those of all nodes, given this pass's: nodes × heads × (key, value)."""
        if self._kv_cache:
            return self._kv_cache.extend(layer, [keys, values], self.total)
        return torch.cat([keys, values], dim=-1)

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks(self.paths, self._kv_cache is None, self._device)

    @cached_property
    def ranks(self) -> Ranks:
        return Ranks(torch.from_numpy(self._parents), len(self.paths))
