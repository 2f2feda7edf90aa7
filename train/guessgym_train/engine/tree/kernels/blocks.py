"""Attention on a prefix tree with PyTorch's own kernels, on copies of the keys.

One dense mask would make every token pay for all others. Instead, neighbouring queries form
blocks, and each block gathers only the keys that it can see, so cost is linear in the batch.
A long unbranched start is plain causal attention, which needs no mask at all.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import NamedTuple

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


class _Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float


class Blocks:
    """The queries of a pass as a chain, if they begin with a long one, and then as blocks."""

    def __init__(self, paths: Sequence[Path], for_update: bool, device: torch.device) -> None:
        has_child_next = [_is_child(later, earlier) for earlier, later in pairwise(paths)]
        has_child_next.append(False)
        chain_length = has_child_next.index(False) + 1
        if chain_length < max(_MIN_CHAIN, len(paths[0])):
            chain_length = 0
        self._chain_length = chain_length
        self._chain = _Chain(paths[chain_length - 1], device) if chain_length else None
        self._branches = None
        if chain_length < len(paths):
            rest = slice(chain_length, None)
            self._branches = _Branches(paths[rest], has_child_next[rest], for_update, device)

    def attend(
        self, queries: Tensor, pairs: Tensor, scale: float, window: int | None, softcap: float = 0
    ) -> Tensor:
        """Each is nodes × heads × numbers, and a head of `pairs` is a key and then a value."""
        options = _Options(scale, window, softcap)
        outputs = []
        if self._chain:
            outputs.append(self._chain.attend(queries[: self._chain_length], pairs, options))
        if self._branches:
            outputs.append(self._branches.attend(queries[self._chain_length :], pairs, options))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _is_child(path: Path, of: Path) -> bool:
    return bool(len(path) > 1 and path[-2] == of[-1])


class _Chain:
    """Queries that are the last nodes of one path."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._nodes = torch.from_numpy(path).to(device, torch.int64)

    def attend(self, queries: Tensor, pairs: Tensor, options: _Options) -> Tensor:
        depth = len(self._nodes)
        repeats = queries.shape[1] // pairs.shape[1]
        visible = pairs.index_select(0, self._nodes).to(queries.dtype).transpose(0, 1)
        visible = visible.repeat_interleave(repeats, dim=0)
        # Blank queries stand for earlier passes' nodes, so that the mask is the causal one.
        blanks = depth - len(queries)
        padded = functional.pad(queries.transpose(0, 1), (0, 0, blanks, 0))
        mask = None
        if options.window and options.window < depth:
            causal = visible.new_ones(depth, depth, dtype=torch.bool).tril()
            mask = _additive_mask(causal.triu(1 - options.window), queries.dtype)
        output = _attend(padded[None], visible[None], mask, options)
        return output[0, :, blanks:].transpose(0, 1)


class _Branches:
    """Any queries, in `_count` blocks of `_size`, each with a list of the keys that it sees."""

    def __init__(
        self,
        paths: Sequence[Path],
        has_child_next: Sequence[bool],
        for_update: bool,
        device: torch.device,
    ) -> None:
        if for_update:  # Copied keys are kept for the backward pass, so few are made.
            size = max(_MIN_TRAINING_BLOCK, max(map(len, paths)) // 4)
        else:
            size = _cheapest_block_size(paths, has_child_next)
        self._count = math.ceil(len(paths) / size)
        self._size = math.ceil(len(paths) / self._count)
        blocks = [slice(n * self._size, (n + 1) * self._size) for n in range(self._count)]
        visible = [_visible_nodes(paths[block], has_child_next[block]) for block in blocks]

        keys = np.zeros((self._count, max(map(len, visible))), dtype=np.int64)
        depths = np.full((self._count, self._size, keys.shape[1]), -1, dtype=np.int32)
        column_of_node = np.empty(int(paths[-1][-1]) + 1, dtype=np.int64)
        for number, (block, nodes) in enumerate(zip(blocks, visible, strict=True)):
            keys[number, : len(nodes)] = nodes
            column_of_node[nodes] = np.arange(len(nodes))
            members = paths[block]
            for query, path in enumerate(members):
                depths[number, query, column_of_node[path]] = np.arange(len(path))
            depths[number, len(members) :, 0] = 0  # Padding must see something, or softmax is NaN.
        self._keys = torch.from_numpy(keys).flatten().to(device)
        # Blocks × queries × keys: a key's place on the query's path, or -1 if it is not there.
        self._depths = torch.from_numpy(depths).to(device)
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    def attend(self, queries: Tensor, pairs: Tensor, options: _Options) -> Tensor:
        length, heads, width = queries.shape
        key_heads = pairs.shape[1]
        repeats = heads // key_heads
        visible = pairs.index_select(0, self._keys).to(queries.dtype)
        visible = visible.unflatten(0, (self._count, -1)).transpose(1, 2)
        padded = functional.pad(queries, (0, 0, 0, 0, 0, self._count * self._size - length))
        # Heads that share a key head become more queries of it, which saves copying the keys.
        grouped = padded.reshape(self._count, self._size, key_heads, repeats, width)
        grouped = grouped.permute(0, 2, 3, 1, 4).flatten(2, 3)
        mask = self._mask(repeats, options.window, queries.dtype)
        output = _attend(grouped, visible, mask, options)
        output = output.unflatten(2, (repeats, self._size)).permute(0, 3, 1, 2, 4)
        return output.reshape(-1, heads, width)[:length]

    def _mask(self, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return the mask of each block, for `repeats` heads in a row."""
        kind = repeats, window, dtype
        if kind not in self._masks:
            is_visible = self._depths >= 0
            if window:
                own_depths = self._depths.amax(dim=-1, keepdim=True)
                is_visible &= self._depths > own_depths - window
            self._masks[kind] = _additive_mask(is_visible, dtype)[:, None].repeat(1, 1, repeats, 1)
        return self._masks[kind]


def _visible_nodes(paths: Sequence[Path], has_child_next: Sequence[bool]) -> Path:
    """Return the nodes of all paths. One that the next path continues adds none to it."""
    leaves = [path for path, has_child in zip(paths, has_child_next, strict=True) if not has_child]
    return np.unique(np.concatenate([*leaves, paths[-1]]))


def _cheapest_block_size(paths: Sequence[Path], has_child_next: Sequence[bool]) -> int:
    """Choose between large blocks, which attend in vain, and small ones, which copy keys often."""
    new_keys = [0]  # that each path has and the one before it lacks
    for number, (earlier, later) in enumerate(pairwise(paths)):
        if has_child_next[number]:
            new_keys.append(1)
        else:
            depth = min(len(earlier), len(later))
            shared = int((earlier[:depth] == later[:depth]).sum())
            new_keys.append(len(later) - shared)
    new_keys_so_far = np.cumsum(new_keys)
    lengths = np.array([len(path) for path in paths])

    def cost(size: int) -> int:
        firsts = np.arange(0, len(paths), size)
        lasts = np.minimum(firsts + size, len(paths)) - 1
        most_keys = (lengths[firsts] + new_keys_so_far[lasts] - new_keys_so_far[firsts]).max()
        return int(len(firsts) * most_keys * (size + _KEY_COPY_COST))

    sizes = [min(2**power, len(paths)) for power in range(1, 10)]
    return min(sizes, key=cost)


def _additive_mask(is_visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(is_visible, 0.0, -torch.inf).to(dtype)


def _attend(queries: Tensor, pairs: Tensor, mask: Tensor | None, options: _Options) -> Tensor:
    """Attend in a batch, causally if there is no mask."""
    keys, values = pairs.chunk(2, dim=-1)
    if options.softcap:
        scores = (queries * options.scale) @ keys.mT
        scores = torch.tanh(scores / options.softcap) * options.softcap
        if mask is None:
            mask = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1)
        return scores.add_(mask).softmax(dim=-1).to(values.dtype) @ values
    with sdpa_kernel(_NOT_CUDNN) if queries.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, is_causal=mask is None, scale=options.scale
        )
