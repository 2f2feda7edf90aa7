"""Attention by an `AttentionPlan`, for transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import compiled, kernels_for
from guessgym_train.engine.tree.plan import AttentionPlan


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
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    plan, scale = attention_plan, scaling or query.shape[-1] ** -0.5
    pairs = plan.pairs(module, keys, values).contiguous()
    if softcap or not kernels_for(queries) is kernels_for(pairs) is compiled:
        return plan.blocks.attend(queries, pairs, scale, sliding_window, softcap or 0)[None], None
    mixed = _Attention.apply(queries.flatten(1).contiguous(), pairs, plan, scale, sliding_window)
    return mixed.view(1, *queries.shape), None


def window_of(module: Any) -> int | None:
    """How far back an attention module sees, by its model's configuration."""
    settings = vars(module.config)
    kinds = settings.get("layer_types")
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return settings.get("sliding_window") if slides else None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, pairs: Tensor, *how: Any) -> Tensor:
        ctx.how = how
        ctx.save_for_backward(queries, pairs)
        return compiled.attend(queries, pairs, *how)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        arguments: list[Any] = [*ctx.saved_tensors, *ctx.how, gradients[0].contiguous()]
        return *compiled.attend_back(*arguments)[1:], None, None, None
