"""The kernels of `plain` in C, for float32 and bf16 on a CPU."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import plain
from guessgym_train.engine.tree.kernels.library import loaded

if TYPE_CHECKING:
    from guessgym_train.engine.tree.plan import AttentionPlan

_WIDEST_HEAD = 256
_FEW_READERS = 16  # queries that see a key, on average; with more, blocks are the faster


def norm(rows: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
    normed = torch.empty(rows.shape, dtype=dtype)
    loaded().run("norm", rows, weight.float()[None], float(epsilon), normed)
    return normed


def norm_back(
    rows: Tensor, weight: Tensor, epsilon: float, gradient: Tensor, onto: Tensor | None
) -> tuple[Tensor, Tensor]:
    results = gradient.new_empty(rows.shape), rows.new_empty(rows.shape)
    loaded().run("norm_back", rows, weight.float()[None], float(epsilon), gradient, onto, *results)
    return results


def gate(inner: Tensor) -> Tensor:
    gated = inner.new_empty(inner.shape[0], inner.shape[1] // 2)
    loaded().run("gate", inner, gated, None, None)
    return gated


def gate_back(inner: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    gated, result = inner.new_empty(gradient.shape), inner.new_empty(inner.shape)
    loaded().run("gate", inner, gated, gradient, result)
    return gated, result


def rotate(heads: Tensor, cosine: Tensor, sine: Tensor, direction: float) -> Tensor:
    turned = heads.new_empty(heads.shape)
    loaded().run("rotate", heads, cosine, sine, float(direction), turned)
    return turned


class Ranks:
    """The queries of a pass in depth-first order, and the ranks that see each node."""

    def __init__(self, parents: Tensor, queries: int) -> None:
        self.table = torch.empty(5, len(parents), dtype=torch.int32)
        self.table[0] = parents
        loaded().run("rank", self.table, queries)
        _, depths, first, end, _ = self.table.numpy()
        seen, lanes = int((end > first).sum()), loaded().lanes
        self.share_few_keys = (end - first).sum() < _FEW_READERS * seen
        self._most_keys = (min(seen, 2 * lanes * int(depths.max() + 1)) // 16 + 1) * 16
        self._scratch = torch.empty(0)

    def scratch(self) -> tuple[int, Tensor]:
        if len(self._scratch) < (threads := torch.get_num_threads()):
            size = self._most_keys * (4 * loaded().lanes + 1)
            self._scratch = torch.empty(threads, size, dtype=torch.float32)
        return self._most_keys, self._scratch


def attend(
    queries: Tensor, pairs: Tensor, plan: AttentionPlan, scale: float, window: int | None
) -> Tensor:
    if (width := pairs.shape[2] // 2) > _WIDEST_HEAD:
        return plain.attend(queries, pairs, plan, scale, window)
    ranks, mixed = plan.ranks, queries.new_empty(queries.shape)
    given = queries, pairs.flatten(1), ranks.table, width, window or 0, float(scale)
    kernel = "decode" if ranks.share_few_keys and width % (4 * loaded().lanes) == 0 else "attend"
    loaded().run(kernel, *given, mixed, None, None, None, *ranks.scratch())
    return mixed


def attend_back(
    queries: Tensor,
    pairs: Tensor,
    plan: AttentionPlan,
    scale: float,
    window: int | None,
    gradient: Tensor,
) -> tuple[Tensor, ...]:
    if (width := pairs.shape[2] // 2) > _WIDEST_HEAD:
        return plain.attend_back(queries, pairs, plan, scale, window, gradient)
    ranks, threads = plan.ranks, torch.get_num_threads()
    results = queries.new_empty(queries.shape), queries.new_empty(queries.shape)
    sums = torch.zeros(
        threads // math.gcd(threads, pairs.shape[1]), *pairs.shape, dtype=torch.float32
    )
    given = queries, pairs.flatten(1), ranks.table, width, window or 0, float(scale)
    outputs = results[0], gradient, results[1], sums.flatten(2).flatten(0, 1)
    loaded().run("attend_back", *given, *outputs, *ranks.scratch())
    return *results, sums.sum(dim=0).to(pairs.dtype)


def draw(logits: Tensor, temperature: float, points: Tensor) -> Tensor:
    tokens = torch.empty(points.shape, dtype=torch.int64)
    loaded().run("draw", logits, float(temperature), points.float(), tokens)
    return tokens


def odds(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    top = torch.empty(len(logits), 1, dtype=torch.int64)
    sums = torch.empty(len(logits), 2, dtype=torch.float32)
    loaded().run("odds", logits, float(temperature), top, sums)
    return top[:, 0], sums[:, 0], sums[:, 1]
