"""Weights in bf16 panels, which c/matmul.c multiplies with float32 or bf16 rows."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.engine.tree.kernels.library import loaded

_LINE, _PANEL, _TILE = 16, 32, 12  # multiples of those in any build
_CACHED_WORDS = 100_000  # of a task's rows, so that they stay in a core's second cache
_FEW_ROWS = 48  # for each thread; fewer would wait for weights that every thread reads
_MANY_ROWS = 256  # from which PyTorch's own matmul is the faster in float32
_ON_AMD = bool(torch.cpu.get_capabilities().get("sse4a"))  # where it never is


def _words(matrix: Tensor, depth_step: int, column_step: int) -> Tensor:
    """Of columns × depth, padded. In bf16, a word is two neighbours along the depth."""
    (columns, depth), size = matrix.shape, 4 // matrix.dtype.itemsize
    spare = (0, -depth % (depth_step * size), 0, -columns % column_step)
    padded = functional.pad(matrix, spare) if any(spare) else matrix
    return padded.contiguous().view(torch.float32)


class LowRank(NamedTuple):
    """The update `down @ up`, in the kernel's words."""

    down: Tensor
    up: Tensor

    @classmethod
    def of(cls, down: Tensor, up: Tensor) -> "LowRank":
        down, up = _words(down.T, _LINE, _PANEL), _words(up.T, 1, _PANEL)
        return cls(down.T.contiguous(), up.T.contiguous())


class Panels:
    def __init__(self, weights: Tensor, dtype: torch.dtype) -> None:
        """Of depth × columns, for rows of `dtype`. Whatever bf16 cannot hold is cut off."""
        library, (self._depth, self._columns) = loaded(), weights.shape
        depth, width, self.paired = self._depth, 2 * library.lanes, dtype == torch.bfloat16
        if self.paired:
            words = _words(weights.T.to(dtype), _LINE, width)
            self._words = words.unflatten(0, (-1, width)).mT.flatten(1)
        else:
            count = -(-self._columns // width)
            size = (depth + -depth % _LINE) * library.lanes
            self._words = torch.zeros(count, size, dtype=torch.float32)
            library.run("pack", weights.contiguous(), self._words)

    @cached_property
    def transposed(self) -> "Panels":
        """Of paired ones, for the backward pass."""
        words = self._words.unflatten(1, (-1, 2 * loaded().lanes)).mT.flatten(0, 1).contiguous()
        return Panels(words.view(torch.bfloat16)[: self._columns, : self._depth], torch.bfloat16)

    def is_faster_for(self, rows: Tensor) -> bool:
        return self.paired or _ON_AMD or rows.shape[0] < _MANY_ROWS

    def times(
        self,
        rows: Tensor,
        update: LowRank | None = None,
        onto: Tensor | None = None,
        out: Tensor | None = None,
        between: Tensor | None = None,
    ) -> Tensor:
        """`onto + rows @ (weights + update)`. It writes `rows @ update.down` to `between`."""
        (count, depth), threads = rows.shape, torch.get_num_threads()
        assert self.paired == (rows.dtype == torch.bfloat16)
        down, up = update or (None, None)
        depth = depth * rows.dtype.itemsize // 4
        depth += -depth % _LINE + (update.down.shape[1] if update else 0)
        most = max(_CACHED_WORDS // depth, _FEW_ROWS)
        if count < _FEW_ROWS * threads:
            chunks, parts = -(-count // most), threads
        else:
            chunks, parts = -(-count // (most * threads)) * threads, 1
        chunk = -(-count // max(chunks * _TILE, 1)) * _TILE or _TILE
        out = rows.new_empty(count, self._columns) if out is None else out
        operands = rows, self._words, down, up, onto, out, between
        loaded().run(
            "multiply", *operands, chunk, parts, self._words.new_empty(threads, chunk * depth)
        )
        return out


def outer(narrow: Tensor, wide: Tensor) -> Tensor:
    """`narrow.T @ wide` in float32, where `Panels` are paired."""
    assert narrow.dtype == wide.dtype == torch.bfloat16
    result = torch.zeros(narrow.shape[1], wide.shape[1], dtype=torch.float32)
    loaded().run("outer", narrow, wide, result)
    return result
