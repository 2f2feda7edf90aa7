"""How one pass over a prefix tree attends.

One dense mask would make every token pay for all others. Instead, neighbouring queries form
blocks, and each block gathers only the keys that it can see, so cost is linear in the batch.
A long unbranched start is plain causal attention, which needs no mask at all.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers

Path = NDArray[np.int32]  # the nodes from the root to a token, itself included

_MIN_CHAIN = 64
_MIN_TRAINING_BLOCK = 32
_KEY_COPY_COST = 6  # in queries that attend to the key


class AttentionPlan:
    """The first `chain` queries are causal; the others form `blocks` of `block_size`."""

    def __init__(
        self,
        paths: Sequence[Path],
        total: int,
        kv_cache: NodeBuffers | None,
        device: torch.device,
    ) -> None:
        """`paths` lead to the nodes of this pass, which are the last of the tree's `total`."""
        self.paths, self.total, self.kv_cache = paths, total, kv_cache
        continues = [len(b) > 1 and b[-2] == a[-1] for a, b in pairwise(paths)] + [False]
        chain = continues.index(False) + 1
        self.chain = chain if chain >= max(_MIN_CHAIN, len(paths[0])) else 0
        self.chain_keys = torch.from_numpy(paths[chain - 1]).to(device, torch.int64)
        self.blocks = 0
        self._biases: dict[tuple[Any, ...], Tensor] = {}
        if self.chain < len(paths):
            self._form_blocks(paths[self.chain :], continues[self.chain :], device)

    def bias(self, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """0 where a block's query sees its key, for `repeats` heads in a row."""
        if (key := (repeats, window, dtype)) not in self._biases:
            visible = self._depths >= 0
            if window:
                visible &= self._depths > self._depths.amax(dim=-1, keepdim=True) - window
            bias = torch.where(visible, 0.0, -torch.inf).to(dtype)
            self._biases[key] = bias[:, None].repeat(1, 1, repeats, 1)
        return self._biases[key]

    def _form_blocks(
        self, paths: Sequence[Path], continues: Sequence[bool], device: torch.device
    ) -> None:
        if self.kv_cache is None:  # copied keys are kept for the backward pass, so few are made
            size = max(_MIN_TRAINING_BLOCK, max(map(len, paths)) // 4)
        else:
            size = _cheapest_block_size(paths, continues)
        self.blocks = -(-len(paths) // size)
        self.block_size = size = -(-len(paths) // self.blocks)
        needed = []
        for start in range(0, self.blocks * size, size):
            rows = range(start, min(start + size, len(paths)))
            leaves = [paths[row] for row in rows if not continues[row] or row == rows[-1]]
            needed.append(np.unique(np.concatenate(leaves or [paths[0]])))
        keys = np.zeros((self.blocks, max(map(len, needed))), dtype=np.int64)
        depths = np.full((self.blocks, size, keys.shape[1]), -1, dtype=np.int32)
        column = np.empty(self.total, dtype=np.int64)
        for block, nodes in enumerate(needed):
            keys[block, : len(nodes)] = nodes
            column[nodes] = np.arange(len(nodes))
            members = paths[block * size : (block + 1) * size]
            for query, path in enumerate(members):
                depths[block, query, column[path]] = np.arange(len(path))
            depths[block, len(members) :, 0] = 0  # padding must see something, or softmax is NaN
        self.keys = torch.from_numpy(keys).flatten().to(device)
        self._depths = torch.from_numpy(depths).to(device)


def _cheapest_block_size(paths: Sequence[Path], continues: Sequence[bool]) -> int:
    """Large blocks attend to many keys in vain, and small ones copy shared keys many times."""
    added = [0]
    for (a, b), follows in zip(pairwise(paths), continues, strict=False):
        common = min(len(a), len(b))
        added.append(1 if follows else len(b) - int((a[:common] == b[:common]).sum()))
    reach, lengths = np.cumsum(added), np.array([len(path) for path in paths])

    def cost(size: int) -> int:
        starts = np.arange(0, len(paths), size)
        ends = np.minimum(starts + size, len(paths)) - 1
        width = (lengths[starts] + reach[ends] - reach[starts]).max()
        return int(len(starts) * width * (size + _KEY_COPY_COST))

    return min((min(2**power, len(paths)) for power in range(1, 10)), key=cost)
