"""Attention over a prefix tree, plugged into transformers' attention interface.

One dense mask would make every token pay for all others. Instead, neighbouring queries form
blocks, and each block gathers only the keys that it can see, so cost is linear in the batch.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "prefix_tree"
_MIN_BLOCK = 32


class KeyValueStore:
    """Each layer's keys and values for all nodes so far, in buffers that grow by doubling."""

    def __init__(self, capacity: int = 0) -> None:
        self._capacity = capacity
        self._buffers: dict[object, Tensor] = {}

    def extend(self, layer: object, new: Tensor, total: int) -> Tensor:
        known = total - len(new)
        buffer = self._buffers.get(layer)
        if buffer is None or len(buffer) < total:
            grown = new.new_empty(
                self._capacity if total <= self._capacity else 2 * total, *new.shape[1:]
            )
            if buffer is not None:
                grown[:known] = buffer[:known]
            buffer = self._buffers[layer] = grown
        buffer[known:total] = new
        return buffer


class AttentionPlan:
    """Which keys each block of queries gathers, and which of those each query may see."""

    def __init__(
        self,
        paths: Sequence[NDArray[np.int32]],
        tokens: Sequence[int],
        store: KeyValueStore | None,
        device: torch.device,
    ) -> None:
        """`paths` lead to the nodes of this pass, and `tokens` are those of the whole tree."""
        self.paths, self.tokens, self.store = paths, tokens, store
        self.total = total = len(tokens)
        # Larger blocks for deeper trees bound how often one key is copied.
        self.blocks = -(-len(paths) // max(_MIN_BLOCK, max(map(len, paths)) // 4))
        self.block_size = size = -(-len(paths) // self.blocks)
        seen = []
        for block in range(self.blocks):
            visible = np.zeros((size, total), dtype=bool)
            members = paths[block * size : (block + 1) * size]
            for query, path in enumerate(members):
                visible[query, path] = True
            visible[len(members) :, 0] = True  # padding must see something, or softmax gives NaN
            needed = np.flatnonzero(visible.any(axis=0))
            seen.append((needed, visible[:, needed]))
        width = max(len(needed) for needed, _ in seen)
        keys = np.zeros((self.blocks, width), dtype=np.int64)
        mask = np.zeros((self.blocks, 1, size, width), dtype=bool)
        for block, (needed, visible) in enumerate(seen):
            keys[block, : len(needed)] = needed
            mask[block, 0, :, : len(needed)] = visible
        self.keys = torch.from_numpy(keys).flatten().to(device)
        self._mask = torch.from_numpy(mask).to(device)
        self._bias: Tensor | None = None

    def bias(self, repeats: int, dtype: torch.dtype) -> Tensor:
        if self._bias is None or self._bias.shape[2] != repeats * self.block_size:
            self._bias = torch.where(self._mask, 0.0, -torch.inf).repeat(1, 1, repeats, 1)
        self._bias = self._bias.to(dtype)
        return self._bias


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_plan: AttentionPlan | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Attention by `attention_plan`; without one, transformers' own SDPA."""
    plan = attention_plan
    if plan is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    _, heads, length, width = query.shape
    key_heads = key.shape[1]
    repeats = heads // key_heads
    pairs = torch.cat([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=-1)
    if plan.store is not None:
        pairs = plan.store.extend(module, pairs, plan.total)
    pairs = pairs.index_select(0, plan.keys).unflatten(0, (plan.blocks, -1)).transpose(1, 2)
    key, value = pairs.split([width, value.shape[-1]], dim=-1)
    query = functional.pad(query[0], (0, 0, 0, plan.blocks * plan.block_size - length))
    # Heads that share a key head become more queries of it, which saves copying the keys.
    query = query.reshape(key_heads, repeats, plan.blocks, plan.block_size, width)
    output = functional.scaled_dot_product_attention(
        query.permute(2, 0, 1, 3, 4).flatten(2, 3),
        key,
        value,
        attn_mask=plan.bias(repeats, query.dtype),
        dropout_p=kwargs.get("dropout", 0.0),
        scale=kwargs.get("scaling"),
    )
    output = output.unflatten(2, (repeats, -1)).permute(0, 3, 1, 2, 4)
    return output.reshape(1, -1, heads, output.shape[-1])[:, :length], None


AttentionInterface.register(IMPLEMENTATION, tree_attention)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
