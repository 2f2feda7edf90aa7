"""The kernels of `plain` in C, for float32 and bf16 on a CPU. `plain` says what each computes."""

import math

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import plain
from guessgym_train.engine.tree.kernels.library import loaded
from guessgym_train.engine.tree.kernels.queries import Queries

_CACHE_LINE = 64  # bytes
_WIDEST_HEAD = 256  # as in c/tree.h
_VECTORS_AT_ONCE = 4  # of a head, in c/decoding.c
_PARTS_A_THREAD = 2  # of the columns of an int8 matmul, so that a slow core can take fewer


def norm(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    """Return the RMS norm of each row, in `dtype`."""
    normed = torch.empty(rows.shape, dtype=dtype)
    loaded().run("norm", rows, weight.float()[None], float(epsilon), normed)
    return normed


def norm_back(
    rows: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, onto: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the normed rows, and the gradient of `rows` added to `onto`."""
    normed = gradient.new_empty(rows.shape)
    for_rows = rows.new_empty(rows.shape)
    weight = weight.float()[None]
    loaded().run("norm_back", rows, weight, float(epsilon), gradient, onto, normed, for_rows)
    return normed, for_rows


def gate(inner: Tensor) -> Tensor:
    """Return `silu(gate) * up`, where `inner` has the two side by side."""
    gated = inner.new_empty(inner.shape[0], inner.shape[1] // 2)
    loaded().run("gate", inner, gated, None, None)
    return gated


def gate_back(inner: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `gate` does, and the gradient of `inner`."""
    gated = inner.new_empty(gradient.shape)
    for_inner = inner.new_empty(inner.shape)
    loaded().run("gate", inner, gated, gradient, for_inner)
    return gated, for_inner


def rotate(heads: Tensor, cosine: Tensor, sine: Tensor, direction: float) -> Tensor:
    """Apply the rotary embedding to heads side by side. A direction of -1 gives its gradient."""
    rotated = heads.new_empty(heads.shape)
    loaded().run("rotate", heads, cosine, sine, float(direction), rotated)
    return rotated


def attend(
    queries: Tensor, pairs: Tensor, plan: Queries, scale: float, window: int | None
) -> Tensor:
    """Return each query's attention to its path."""
    width = pairs.shape[2] // 2
    if width > _WIDEST_HEAD:
        return plain.attend(queries, pairs, plan, scale, window)
    kernel = "attend_in_blocks"
    if plan.ranks.share_few_keys and width % (_VECTORS_AT_ONCE * loaded().lanes) == 0:
        kernel = "attend_along_paths"
    mixed = queries.new_empty(queries.shape)
    attention = _attention_fields(queries, pairs, plan, scale, window, mixed)
    loaded().run(kernel, *attention, plan.ranks.scratch())
    return mixed


def attend_back(
    queries: Tensor,
    pairs: Tensor,
    plan: Queries,
    scale: float,
    window: int | None,
    gradient: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `attend` does, and the gradients of `queries` and `pairs`."""
    if pairs.shape[2] // 2 > _WIDEST_HEAD:
        return plain.attend_back(queries, pairs, plan, scale, window, gradient)
    mixed = queries.new_empty(queries.shape)
    for_queries = queries.new_empty(queries.shape)
    # A task is one key head of one copy, and there are as many as the threads can share evenly.
    threads = torch.get_num_threads()
    copies = threads // math.gcd(threads, pairs.shape[1])
    sums = torch.zeros(copies, *pairs.shape, dtype=torch.float32)
    attention = _attention_fields(queries, pairs, plan, scale, window, mixed)
    gradients = gradient, for_queries, sums.flatten(2).flatten(0, 1)
    loaded().run("attend_in_blocks_back", *attention, *gradients, plan.ranks.scratch())
    for_pairs = sums[0]
    for other in sums[1:]:
        for_pairs += other
    return mixed, for_queries, for_pairs.to(pairs.dtype)


def _attention_fields(
    queries: Tensor, pairs: Tensor, plan: Queries, scale: float, window: int | None, mixed: Tensor
) -> tuple[Tensor | float, ...]:
    """Return the fields of `Attention` in c/tree.h."""
    width = pairs.shape[2] // 2
    return queries, pairs.flatten(1), plan.ranks.table, width, window or 0, float(scale), mixed


def draw(logits: Tensor, temperature: float, points: Tensor) -> Tensor:
    """Return, for each of a row's points in (0, 1], where the cumulative probability reaches it."""
    tokens = torch.empty(points.shape, dtype=torch.int64)
    loaded().run("draw", logits, float(temperature), points.float(), tokens)
    return tokens


def odds(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite `logits` with odds against the top token, and return it and two sums of them."""
    top_tokens = torch.empty(len(logits), 1, dtype=torch.int64)
    sums = torch.empty(len(logits), 2, dtype=torch.float32)
    loaded().run("odds", logits, float(temperature), top_tokens, sums)
    return top_tokens[:, 0], sums[:, 0], sums[:, 1]


def quantize(rows: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return `hadamard(rows) * factors` as int8 numbers, and a column of the rows' scales."""
    count, width = rows.shape
    padded_width = width + -width % plain.ROTATED
    # Rows that lie a power of two apart would collide in the cache.
    integers = torch.empty(count, padded_width + _CACHE_LINE, dtype=torch.int8)[:, :padded_width]
    scales = torch.empty(count, 1, dtype=torch.float32)
    scratch = torch.empty(torch.get_num_threads(), padded_width, dtype=torch.float32)
    loaded().run("quantize", rows, factors, integers, scales, scratch)
    return integers, scales


def multiply_int8(
    rows: Tensor,
    row_scales: Tensor,
    weights: Tensor,
    factors: Tensor | None,
    onto: Tensor | None,
    out: Tensor,
) -> None:
    """Write `onto + hadamard(rows @ weights * row_scales * factors)` to `out`, less the padding."""
    is_transposed = weights.is_contiguous()  # A linear layer holds columns × depth.
    held = weights if is_transposed else weights.T
    product = rows, row_scales, held, is_transposed, factors, onto, out
    parts = _PARTS_A_THREAD * torch.get_num_threads()
    loaded().run("multiply_int8", *product, parts, loaded().has_vnni)
