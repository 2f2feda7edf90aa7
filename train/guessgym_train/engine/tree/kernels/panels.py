"""Weights in bf16 panels, which c/matmul.c multiplies with float32 rows."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.engine.tree.kernels.library import loaded

_LINE, _PANEL, _TILE = 16, 32, 12  # multiples of those in any build
_CACHED_NUMBERS = 100_000  # of a task's rows, so that they stay in a core's second cache
_FEW_ROWS = 48  # for each thread; fewer would wait for weights that every thread reads


class LowRank(NamedTuple):
    """The update `down @ up`, padded for the kernel."""

    down: Tensor
    up: Tensor

    @classmethod
    def of(cls, down: Tensor, up: Tensor) -> "LowRank":
        (depth, rank), columns = down.shape, up.shape[1]
        down = functional.pad(down, (0, -rank % _PANEL, 0, -depth % _LINE)).contiguous()
        up = functional.pad(up, (0, -columns % _PANEL, 0, -rank % _LINE)).contiguous()
        return cls(down, up)


class Panels:
    def __init__(self, weights: Tensor) -> None:
        """Of depth × columns. Whatever bf16 cannot hold is cut off."""
        library, (depth, self._columns) = loaded(), weights.shape
        count = -(-self._columns // (2 * library.lanes))
        self._words = torch.zeros(count, (depth + -depth % _LINE) * library.lanes)
        library.run("pack", weights.contiguous(), self._words)

    def times(
        self,
        rows: Tensor,
        update: LowRank | None = None,
        onto: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`onto + rows @ (weights + update)`."""
        (count, depth), threads = rows.shape, torch.get_num_threads()
        down, up = update or (None, None)
        depth += -depth % _LINE + (update.down.shape[1] if update else 0)
        most = max(_CACHED_NUMBERS // depth, _FEW_ROWS)
        if count < _FEW_ROWS * threads:
            chunks, parts = -(-count // most), threads
        else:
            chunks, parts = -(-count // (most * threads)) * threads, 1
        chunk = -(-count // max(chunks * _TILE, 1)) * _TILE or _TILE
        out = torch.empty(count, self._columns) if out is None else out
        operands = rows, self._words, down, up, onto, out
        loaded().run("multiply", *operands, chunk, parts, torch.empty(threads, chunk * depth))
        return out
