"""The kernels in PyTorch, for any device. Matrices have a row for each node."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from guessgym_train.engine.tree.plan import AttentionPlan


def norm(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    return functional.rms_norm(rows, weight.shape, weight.to(rows.dtype), epsilon).to(dtype)


def norm_back(
    rows: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, onto: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The normed rows, and the gradient of `rows` added to `onto`."""
    scale = (rows.float().square().mean(dim=1, keepdim=True) + epsilon).rsqrt()
    unit, weighted = rows * scale, gradient.float() * weight
    result = (weighted - unit * (weighted * unit).mean(dim=1, keepdim=True)) * scale
    result = result if onto is None else result + onto
    return (unit * weight).to(gradient.dtype), result.to(rows.dtype)


def gate(inner: Tensor) -> Tensor:
    opener, up = inner.chunk(2, dim=1)
    return functional.silu(opener).mul_(up)


def gate_back(inner: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gated rows, and the gradient of `inner`."""
    opener, up = inner.chunk(2, dim=1)
    opened, for_opener = (
        functional.silu(opener),
        torch.ops.aten.silu_backward(gradient * up, opener),
    )
    return opened * up, torch.cat([for_opener, opened * gradient], dim=1)


def rotate(heads: Tensor, cosine: Tensor, sine: Tensor, direction: float) -> Tensor:
    """Rotary positions for heads side by side. The opposite direction gives the gradient."""
    half = cosine.shape[1] // 2
    cosine, sine = cosine[:, None, :half], sine[:, None, :half] * direction
    x, y = heads.unflatten(1, (-1, 2, half)).unbind(2)
    return torch.stack([x * cosine - y * sine, y * cosine + x * sine], 2).flatten(1).to(heads.dtype)


def attend(
    queries: Tensor, pairs: Tensor, plan: AttentionPlan, scale: float, window: int | None
) -> Tensor:
    """`pairs` is all nodes × key heads × (key, value); the heads of `queries` are side by side."""
    heads = queries.unflatten(1, (-1, pairs.shape[2] // 2))
    return plan.blocks.attend(heads, pairs, scale, window).flatten(1)


def attend_back(
    queries: Tensor,
    pairs: Tensor,
    plan: AttentionPlan,
    scale: float,
    window: int | None,
    gradient: Tensor,
) -> tuple[Tensor, ...]:
    """What `attend` gives, and the gradients of `queries` and `pairs`."""
    inputs = queries.detach().requires_grad_(), pairs.detach().requires_grad_()
    with torch.enable_grad():
        mixed = attend(*inputs, plan, scale, window)
    return mixed.detach(), *torch.autograd.grad(mixed, inputs, gradient)


def draw(logits: Tensor, temperature: float, points: Tensor) -> Tensor:
    """For each of a row's points in (0, 1], the token where the cumulative probability reaches it.

    So one of zero probability is never drawn. Logits that are no numbers give a token past the end.
    """
    cumulative = (logits.float() / temperature).softmax(dim=1).cumsum(dim=1)
    tokens = torch.searchsorted(cumulative, points * cumulative[:, -1:])
    return tokens.masked_fill_(cumulative[:, -1:].isnan(), logits.shape[1])


def odds(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Writes each token's odds against the top one over `logits`, with 0 in the top one's place.

    Returns the top tokens, the sum of the odds, and their sum weighted by their logarithms.
    """
    most, top = logits.max(dim=1, keepdim=True)
    gaps = (logits.float() - most).div_(temperature).clamp_(min=-99)
    each = gaps.exp().scatter_(1, top, 0)
    logits.copy_(each)
    return top[:, 0], each.sum(dim=1), torch.linalg.vecdot(each, gaps)
