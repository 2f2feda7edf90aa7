"""Copies of weights in bf16 panels, which c/matmul.c multiplies with float32 or bf16 rows."""

import math
from functools import cached_property

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import matmul
from guessgym_train.engine.tree.kernels.library import loaded
from guessgym_train.engine.tree.kernels.low_rank import LowRank
from guessgym_train.engine.tree.kernels.weights import Unpacked, Weights


class PairedPanels(Weights):
    """Panels for bf16 rows, in which a word holds two neighbours along the depth."""

    def __init__(self, matrix: Tensor) -> None:
        """`matrix` is columns × depth, as a linear layer holds it."""
        self.columns, self._depth = matrix.shape
        self._panel_width = 2 * loaded().lanes
        words = matmul.as_words(matrix.bfloat16(), matmul.LINE, self._panel_width)
        self._panels = words.unflatten(0, (-1, self._panel_width)).mT.flatten(1)

    @cached_property
    def transposed(self) -> Weights:
        """Another copy, which is made when a backward pass first needs it."""
        words = self._panels.unflatten(1, (-1, self._panel_width)).mT.flatten(0, 1).contiguous()
        matrix = words.view(torch.bfloat16)[: self.columns, : self._depth]
        return PairedPanels(matrix.T)

    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        assert rows.dtype == torch.bfloat16
        matmul.multiply(rows, self._panels, update.words if update else None, onto, out, between)


class FloatPanels(Weights):
    """Panels for float32 rows, of weights that bf16 holds exactly. They halve decoding's reads."""

    def __init__(self, original: Unpacked) -> None:
        self._original = original
        self.columns = original.columns
        matrix = torch.cat([each.bfloat16().T for each in original.matrices], dim=1).contiguous()
        lanes = loaded().lanes
        count = math.ceil(self.columns / (2 * lanes))
        padded_depth = len(matrix) + -len(matrix) % matmul.LINE
        self._panels = torch.zeros(count, padded_depth * lanes, dtype=torch.float32)
        loaded().run("pack", matrix, self._panels)

    @property
    def transposed(self) -> Weights:
        """The backward pass has many rows, so it would gain little from a copy."""
        return self._original.transposed

    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        assert rows.dtype == torch.float32
        if matmul.is_faster_for(rows):
            words = update.words if update else None
            matmul.multiply(rows, self._panels, words, onto, out, between)
        else:
            self._original.multiply(rows, update, onto, out, between)
