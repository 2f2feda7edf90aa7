"""Attention on a prefix tree with PyTorch's own kernels, which need their keys side by side.

One dense mask would make every token pay for all others. Instead, neighbouring queries form
blocks, and each block gathers only the keys that it can see, so cost is linear in the batch.
A long unbranched start is plain causal attention, which needs no mask at all.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from guessgym_train.engine.tree.trie import Path

_MIN_CHAIN = 64
_MIN_TRAINING_BLOCK = 32
_KEY_COPY_COST = 6  # in queries that attend to the key
# cuDNN keeps a graph for each shape of attention, and no two trees have the same shape.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Blocks:
    """The first `_chain` queries are causal; the others form `_count` blocks of `_size`."""

    def __init__(self, paths: Sequence[Path], for_update: bool, device: torch.device) -> None:
        continues = [len(b) > 1 and b[-2] == a[-1] for a, b in pairwise(paths)] + [False]
        chain = continues.index(False) + 1
        self._chain = chain if chain >= max(_MIN_CHAIN, len(paths[0])) else 0
        self._chain_keys = torch.from_numpy(paths[chain - 1]).to(device, torch.int64)
        self._count = 0
        self._biases: dict[tuple[Any, ...], Tensor] = {}
        if self._chain < len(paths):
            self._form_blocks(paths[self._chain :], continues[self._chain :], for_update)

    def attend(
        self, queries: Tensor, pairs: Tensor, scale: float, window: int | None, cap: float = 0
    ) -> Tensor:
        """Each is nodes × heads × numbers, and a head of `pairs` is a key, then a value."""
        (length, heads, width), key_heads, chain = queries.shape, pairs.shape[1], self._chain
        query, repeats, outputs = queries.transpose(0, 1), heads // key_heads, []
        if chain:
            own = pairs.index_select(0, self._chain_keys).to(query.dtype).transpose(0, 1)[None]
            depth, bias = own.shape[2], None
            # Blank queries stand for earlier passes' nodes, so that the mask is the causal one.
            padded = functional.pad(query[None, :, :chain], (0, 0, depth - chain, 0))
            if (window or depth) < depth:
                visible = own.new_ones(depth, depth, dtype=torch.bool).tril()
                visible = visible.triu(1 - (window or depth))
                bias = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
            output = _attend(padded, own.repeat_interleave(repeats, dim=1), bias, scale, cap)
            outputs.append(output[0, :, depth - chain :].transpose(0, 1))
        if self._count:
            own = pairs.index_select(0, self._keys).to(query.dtype).unflatten(0, (self._count, -1))
            spare = chain + self._count * self._size - length
            padded = functional.pad(query[:, chain:], (0, 0, 0, spare))
            # Heads that share a key head become more queries of it, which saves copying the keys.
            padded = padded.reshape(key_heads, repeats, self._count, self._size, width)
            padded = padded.permute(2, 0, 1, 3, 4).flatten(2, 3)
            bias = self._bias(repeats, window, query.dtype)
            output = _attend(padded, own.transpose(1, 2), bias, scale, cap)
            output = output.unflatten(2, (repeats, -1)).permute(0, 3, 1, 2, 4)
            outputs.append(output.reshape(-1, heads, width)[: length - chain])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _bias(self, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """0 where a block's query sees its key, for `repeats` heads in a row."""
        if (key := (repeats, window, dtype)) not in self._biases:
            visible = self._depths >= 0
            if window:
                visible &= self._depths > self._depths.amax(dim=-1, keepdim=True) - window
            bias = torch.where(visible, 0.0, -torch.inf).to(dtype)
            self._biases[key] = bias[:, None].repeat(1, 1, repeats, 1)
        return self._biases[key]

    def _form_blocks(
        self, paths: Sequence[Path], continues: Sequence[bool], for_update: bool
    ) -> None:
        total, device = int(paths[-1][-1]) + 1, self._chain_keys.device
        if for_update:  # copied keys are kept for the backward pass, so few are made
            size = max(_MIN_TRAINING_BLOCK, max(map(len, paths)) // 4)
        else:
            size = _cheapest_block_size(paths, continues)
        self._count = -(-len(paths) // size)
        self._size = size = -(-len(paths) // self._count)
        needed = []
        for start in range(0, self._count * size, size):
            rows = range(start, min(start + size, len(paths)))
            leaves = [paths[row] for row in rows if not continues[row] or row == rows[-1]]
            needed.append(np.unique(np.concatenate(leaves or [paths[0]])))
        keys = np.zeros((self._count, max(map(len, needed))), dtype=np.int64)
        depths = np.full((self._count, size, keys.shape[1]), -1, dtype=np.int32)
        column = np.empty(total, dtype=np.int64)
        for block, nodes in enumerate(needed):
            keys[block, : len(nodes)] = nodes
            column[nodes] = np.arange(len(nodes))
            members = paths[block * size : (block + 1) * size]
            for query, path in enumerate(members):
                depths[block, query, column[path]] = np.arange(len(path))
            depths[block, len(members) :, 0] = 0  # padding must see something, or softmax is NaN
        self._keys = torch.from_numpy(keys).flatten().to(device)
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


def _attend(query: Tensor, pairs: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    key, value = pairs.chunk(2, dim=-1)
    if cap:
        scores = torch.tanh((query * scale) @ key.mT / cap) * cap
        bias = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1) if bias is None else bias
        return scores.add_(bias).softmax(dim=-1).to(value.dtype) @ value
    with sdpa_kernel(_NOT_CUDNN) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask=bias, is_causal=bias is None, scale=scale
        )
