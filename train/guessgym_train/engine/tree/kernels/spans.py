"""Attention for decoding with PyTorch's own kernels, on the KV cache as it lies.

Every query goes through every key, and a mask hides those off its path. A GPU does that for a few
queries in the time that it takes to read the keys, so copying each query's own would only cost.
The cache is viewed as a batch of spans, which keeps all of the GPU's cores busy, and the spans'
results are merged by their log-sum-exp.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from guessgym_train.engine.tree.trie import Path

# How many queries can attend to a key in the time of copying it. On a GPU, that is an estimate from
# the ratio of its arithmetic to its bandwidth.
_KEY_COPY_COSTS = {"cpu": 6, "cuda": 128}
_MOST_SPANS = 32
_SHORTEST_SPAN = 128
_ALIGNMENT = 16  # numbers; CUDA's kernel needs aligned rows of heads and of the mask
_HIDDEN = -30_000.0  # not -∞, since a span with no visible key needs a log-sum-exp too


class Spans:
    """The cache as `_count` spans of `_size` keys, which begin `_step` apart.

    They overlap a little, so that the last one ends where the cache does.
    """

    @staticmethod
    def pay_off(paths: Sequence[Path], total: int, device: torch.device) -> bool:
        """Return whether attending to all `total` keys costs less than copying the visible ones."""
        most_queries = _KEY_COPY_COSTS.get(device.type, 0)
        if len(paths) > most_queries:
            return False
        is_visible = np.zeros(total, dtype=bool)
        is_visible[np.concatenate(paths)] = True
        return bool(len(paths) * total <= most_queries * is_visible.sum())

    @staticmethod
    def accept(queries: Tensor, pairs: Tensor) -> bool:
        """Return whether `attend` takes these. It has no backward pass."""
        if queries.requires_grad or pairs.requires_grad:
            return False
        return queries.dtype == pairs.dtype and queries.shape[2] % _ALIGNMENT == 0

    def __init__(self, paths: Sequence[Path], total: int, device: torch.device) -> None:
        self._paths = paths
        self._device = device
        self._count = min(max(total // _SHORTEST_SPAN, 1), _MOST_SPANS)
        self._step = total // self._count
        self._size = total - (self._count - 1) * self._step
        self._masks: dict[tuple[int, int | None, torch.dtype], Tensor] = {}

    def attend(self, queries: Tensor, pairs: Tensor, scale: float, window: int | None) -> Tensor:
        """Each is nodes × heads × numbers, and a head of `pairs` is a key and then a value."""
        key_heads = pairs.shape[1]
        repeats = queries.shape[1] // key_heads
        # Heads that share a key head become more queries of it.
        grouped = queries.unflatten(1, (key_heads, repeats)).transpose(0, 1).flatten(1, 2)
        grouped = grouped.repeat(self._count, 1, 1, 1)
        spans = pairs.unfold(0, self._size, self._step)[: self._count].mT
        keys, values = spans.chunk(2, dim=-1)
        mask = self._mask(repeats, window, queries.dtype).expand(-1, key_heads, -1, -1)
        outputs, log_sums = _attend_with_log_sums(grouped, keys, values, mask, scale)
        shares = log_sums.softmax(dim=0)[..., None]
        merged = (outputs * shares).sum(dim=0).to(queries.dtype)
        return merged.unflatten(1, (-1, repeats)).transpose(0, 1).flatten(1, 2)

    def _mask(self, repeats: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Return spans × 1 × (queries × repeats) × keys, with 0 where a query sees a key."""
        kind = repeats, window, dtype
        if kind not in self._masks:
            seen = [path[-window:] if window else path for path in self._paths]
            nodes = np.concatenate(seen).astype(np.int64)
            queries = np.repeat(np.arange(len(seen)), [len(path) for path in seen])
            spans = np.minimum(nodes // self._step, self._count - 1)
            places = np.stack([spans, queries, nodes - spans * self._step])
            span, query, key = torch.from_numpy(places).to(self._device)
            padded_size = self._size + -self._size % _ALIGNMENT
            shape = self._count, len(seen), repeats, padded_size
            mask = torch.full(shape, _HIDDEN, dtype=dtype, device=self._device)
            mask[span, query, :, key] = 0
            self._masks[kind] = mask.flatten(1, 2)[:, None, :, : self._size]
        return self._masks[kind]


def _attend_with_log_sums(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Call the kernels behind `scaled_dot_product_attention`, which itself drops their log-sums."""
    if queries.is_cpu:
        outputs, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            queries, keys, values, attn_mask=mask, scale=scale
        )
        return outputs, log_sums
    outputs, padded_log_sums, _, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        queries, keys, values, mask, compute_log_sumexp=True, scale=scale
    )
    return outputs, padded_log_sums[:, :, : queries.shape[2]]
