"""The kernels in PyTorch, for any device. Matrices have a row for each node."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.engine.tree.kernels.queries import Queries

ROTATED = 64  # numbers that one Hadamard rotation mixes, as in c/hadamard.h
_CONVERTED = 512  # columns of int8 weights that are in float32 together


def norm(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Return the RMS norm of each row, in `dtype`."""
    return functional.rms_norm(rows, weight.shape, weight.to(rows.dtype), epsilon).to(dtype)


def norm_back(
    rows: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, onto: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the normed rows, and the gradient of `rows` added to `onto`."""
    inverse_rms = (rows.float().square().mean(dim=1, keepdim=True) + epsilon).rsqrt()
    unit = rows * inverse_rms
    for_unit = gradient.float() * weight
    # A row's length has no effect, so the gradient loses its part along the row.
    along = (for_unit * unit).mean(dim=1, keepdim=True)
    for_rows = (for_unit - unit * along) * inverse_rms
    if onto is not None:
        for_rows = for_rows + onto
    return (unit * weight).to(gradient.dtype), for_rows.to(rows.dtype)


def gate(inner: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where `inner` has the two side by side."""
    gates, ups = inner.chunk(2, dim=1)
    return functional.silu(gates).mul_(ups)


def gate_back(inner: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `gate` does, and the gradient of `inner`."""
    gates, ups = inner.chunk(2, dim=1)
    activated = functional.silu(gates)
    for_gates = torch.ops.aten.silu_backward(gradient * ups, gates)
    for_ups = activated * gradient
    return activated * ups, torch.cat([for_gates, for_ups], dim=1)


def rotate(heads: Tensor, cosine: Tensor, sine: Tensor, direction: float) -> Tensor:
    """Apply the rotary embedding to heads side by side. A direction of -1 gives its gradient."""
    half = cosine.shape[1] // 2
    cosine = cosine[:, None, :half]
    sine = sine[:, None, :half] * direction
    x, y = heads.unflatten(1, (-1, 2, half)).unbind(2)
    rotated = torch.stack([x * cosine - y * sine, y * cosine + x * sine], dim=2)
    return rotated.flatten(1).to(heads.dtype)


def attend(
    queries: Tensor,
    pairs: Tensor,
    plan: Queries,
    scale: float,
    window: int | None,
    softcap: float = 0,
) -> Tensor:
    """Return each query's attention to its path.

    The heads of `queries` are side by side, and `pairs` is all nodes × key heads × (key, value).
    """
    heads = queries.unflatten(1, (-1, pairs.shape[2] // 2))
    if not softcap and plan.spans and plan.spans.accept(heads, pairs):
        return plan.spans.attend(heads, pairs, scale, window).flatten(1)
    return plan.blocks.attend(heads, pairs, scale, window, softcap).flatten(1)


def attend_back(
    queries: Tensor,
    pairs: Tensor,
    plan: Queries,
    scale: float,
    window: int | None,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `attend` does, and the gradients of `queries` and `pairs`."""
    queries = queries.detach().requires_grad_()
    pairs = pairs.detach().requires_grad_()
    with torch.enable_grad():
        mixed = attend(queries, pairs, plan, scale, window)
    for_queries, for_pairs = torch.autograd.grad(mixed, [queries, pairs], gradient)
    return mixed.detach(), for_queries, for_pairs


def draw(logits: Tensor, temperature: float, points: Tensor) -> Tensor:
    """Return, for each of a row's points in (0, 1], where the cumulative probability reaches it.

    So a token of zero probability is never drawn. Logits that are NaN give a token past the end.
    """
    cumulative = (logits.float() / temperature).softmax(dim=1).cumsum(dim=1)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, points * totals)
    return tokens.masked_fill_(totals.isnan(), logits.shape[1])


def odds(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite `logits` with each token's odds against the top one, whose own place gets 0.

    Return the top tokens, the sum of the odds, and their sum weighted by their logarithms.
    """
    top_logits, top_tokens = logits.max(dim=1, keepdim=True)
    log_odds = (logits.float() - top_logits).div_(temperature).clamp_(min=-99)
    token_odds = log_odds.exp().scatter_(1, top_tokens, 0)
    logits.copy_(token_odds)
    return top_tokens[:, 0], token_odds.sum(dim=1), torch.linalg.vecdot(token_odds, log_odds)


def quantize(rows: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `hadamard(rows) * factors` as int8 numbers, and a column of the rows' scales."""
    rotated = hadamard(rows.float())
    if factors is not None:
        rotated *= factors
    scales = rotated.abs().amax(dim=1, keepdim=True) / 127 + 1e-30
    return (rotated / scales).round().to(torch.int8), scales


def multiply_int8(
    rows: Tensor,
    row_scales: Tensor,
    weights: Tensor,
    factors: Tensor | None,
    onto: Tensor | None,
    out: Tensor,
) -> None:
    """Write `onto + hadamard(rows @ weights * row_scales * factors)` to `out`, less the padding."""
    # PyTorch has a fast int8 matmul only on a few devices. This saves no time, but still memory.
    rows = rows.float()
    sums = torch.cat([rows @ piece.float() for piece in weights.split(_CONVERTED, dim=1)], dim=1)
    sums *= row_scales
    if factors is not None:
        sums *= factors
    rotated = hadamard(sums)[:, : out.shape[1]]
    out.copy_(rotated if onto is None else rotated + onto)


def hadamard(rows: Tensor) -> Tensor:
    """Pad rows to whole runs of `ROTATED` numbers, and rotate each run. Twice undoes it."""
    padded = functional.pad(rows, (0, -rows.shape[1] % ROTATED))
    return (padded.unflatten(1, (-1, ROTATED)) @ hadamard_matrix(rows.device)).flatten(1)


@cache
def hadamard_matrix(device: torch.device) -> Tensor:
    """Return Sylvester's Hadamard matrix, scaled so that it is a rotation."""
    signs = torch.tensor([[1, 1], [1, -1]], dtype=torch.float32)
    matrix = signs
    while len(matrix) < ROTATED:
        matrix = torch.kron(matrix, signs)
    return (matrix / ROTATED**0.5).to(device)
