"""A low-rank update of a weight matrix, such as LoRA's."""

from functools import cached_property

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels import matmul


class LowRank:
    """The update `down @ up`, where `down` is depth × rank and `up` is rank × columns."""

    def __init__(self, down: Tensor, up: Tensor) -> None:
        self.down = down
        self.up = up
        self.rank = len(up)

    @cached_property
    def transposed(self) -> "LowRank":
        """The update of the transposed weights, for the backward pass."""
        return LowRank(self.up.T, self.down.T)

    @cached_property
    def words(self) -> matmul.UpdateWords:
        """The update as our matmul kernel reads it."""
        down = matmul.as_words(self.down.T, matmul.LINE, matmul.PANEL)
        up = matmul.as_words(self.up.T, 1, matmul.PANEL)
        return matmul.UpdateWords(down.T.contiguous(), up.T.contiguous())

    def narrowed(self, rows: Tensor) -> Tensor:
        """Return `rows @ down`."""
        if not matmul.is_faster_for(rows):
            return (self.down.T @ rows.T).T  # faster with the narrow factor first
        between = rows.new_empty(len(rows), self.rank)
        matmul.multiply(rows, None, self.words, None, None, between)
        return between

    def add_to(self, total: Tensor, rows: Tensor, between: Tensor | None) -> None:
        """Add `rows @ down @ up` to `total`, and write `rows @ down` to `between`."""
        if matmul.is_faster_for(rows):
            matmul.multiply(rows, None, self.words, total, total, between)
            return
        between = torch.mm(rows, self.down, out=between)
        if total.dtype == between.dtype:
            total.addmm_(between, self.up)
        else:
            total.add_(between @ self.up)
