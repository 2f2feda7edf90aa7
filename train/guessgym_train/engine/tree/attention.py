"""Attention by an `AttentionPlan`, for transformers' attention interface."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from guessgym_train.engine.tree.plan import AttentionPlan

_SCORES_AT_ONCE = 2**23
# cuDNN keeps a graph for each shape of attention, and no two trees have the same shape.
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    plan = attention_plan
    _batch, heads, length, width = query.shape
    key_heads, widths = key.shape[1], [width, value.shape[-1]]
    repeats, scale = heads // key_heads, scaling or width**-0.5
    new = [each.squeeze(0).transpose(0, 1) for each in (key, value)]
    pairs = plan.kv_cache.extend(module, new, plan.total) if plan.kv_cache else torch.cat(new, -1)
    outputs = []
    if plan.chain:
        own = pairs.index_select(0, plan.chain_keys).to(query.dtype).transpose(0, 1)[None]
        depth = own.shape[2]
        # Blank queries stand for the nodes of earlier passes, so that the mask is the causal one.
        queries = functional.pad(query[:, :, : plan.chain], (0, 0, depth - plan.chain, 0))
        bias = None
        if (sliding_window or depth) < depth:
            visible = own.new_ones(depth, depth, dtype=torch.bool).tril()
            visible = visible.triu(1 - (sliding_window or depth))
            bias = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        key, value = own.repeat_interleave(repeats, dim=1).split(widths, dim=-1)
        output = _attend(queries, key, value, bias, scale, softcap)
        outputs.append(output[:, :, depth - plan.chain :].transpose(1, 2))
    if plan.blocks:
        gathered = pairs.index_select(0, plan.keys).to(query.dtype).unflatten(0, (plan.blocks, -1))
        key, value = gathered.transpose(1, 2).split(widths, dim=-1)
        spare = plan.chain + plan.blocks * plan.block_size - length
        queries = functional.pad(query[0, :, plan.chain :], (0, 0, 0, spare))
        # Heads that share a key head become more queries of it, which saves copying the keys.
        queries = queries.reshape(key_heads, repeats, plan.blocks, plan.block_size, width)
        queries = queries.permute(2, 0, 1, 3, 4).flatten(2, 3)
        bias = plan.bias(repeats, sliding_window, query.dtype)
        output = _attend(queries, key, value, bias, scale, softcap)
        output = output.unflatten(2, (repeats, -1)).permute(0, 3, 1, 2, 4)
        outputs.append(output.reshape(1, -1, heads, widths[1])[:, : length - plan.chain])
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


def window_of(module: Any) -> int | None:
    """How far back an attention module sees, by its model's configuration."""
    settings = vars(module.config)
    kinds = settings.get("layer_types")
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return settings.get("sliding_window") if slides else None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float, cap: float | None
) -> Tensor:
    # In bf16 on a CPU, plain matmuls take under half the time of torch's fused kernel.
    few_scores = query.shape[:-1].numel() * key.shape[-2] <= _SCORES_AT_ONCE
    if cap or (few_scores and query.is_cpu and query.dtype == torch.bfloat16):
        scores = (query * scale) @ key.contiguous().mT
        scores = torch.tanh(scores / cap) * cap if cap else scores
        bias = scores.new_full(scores.shape[-2:], -torch.inf).triu_(1) if bias is None else bias
        return scores.add_(bias).softmax(dim=-1).to(value.dtype) @ value
    with sdpa_kernel(_NOT_CUDNN) if query.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask=bias, is_causal=bias is None, scale=scale
        )
