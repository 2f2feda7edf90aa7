"""Attention on a prefix tree for transformers' attention interface, in layers that aren't fused."""

from typing import Any

import torch
from torch import Tensor, nn

from guessgym_train.engine.tree.kernels import compiled, library, plain
from guessgym_train.engine.tree.plan import AttentionPlan


def tree_attention(
    module: nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """Attend by the plan, and not by the mask. Each input is 1 × heads × nodes × numbers."""
    heads, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    queries = heads.flatten(1).contiguous()
    pairs = attention_plan.pairs(module, keys, values).contiguous()
    scale = scaling or query.shape[-1] ** -0.5
    if not softcap and library.accepts(queries) and library.accepts(pairs):
        mixed = _CompiledAttention.apply(queries, pairs, attention_plan, scale, sliding_window)
    else:
        mixed = plain.attend(queries, pairs, attention_plan, scale, sliding_window, softcap or 0)
    return mixed.reshape(1, *heads.shape), None


class _CompiledAttention(torch.autograd.Function):
    """The C kernels' attention, for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        pairs: Tensor,
        plan: AttentionPlan,
        scale: float,
        window: int | None,
    ) -> Tensor:
        ctx.plan = plan
        ctx.scale = scale
        ctx.window = window
        ctx.save_for_backward(queries, pairs)
        return compiled.attend(queries, pairs, plan, scale, window)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, pairs = ctx.saved_tensors
        _, for_queries, for_pairs = compiled.attend_back(
            queries, pairs, ctx.plan, ctx.scale, ctx.window, gradients[0].contiguous()
        )
        return for_queries, for_pairs, None, None, None
