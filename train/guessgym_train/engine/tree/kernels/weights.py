"""What every format of weights can do, and the formats that PyTorch multiplies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from guessgym_train.engine.tree.kernels.low_rank import LowRank

_CONVERTED_AT_ONCE = 2**20  # weights on a CPU, so that their copy stays in its cache


class Weights(ABC):
    """A matrix of depth × `columns`, for rows of one type to be multiplied with."""

    columns: int

    def times(
        self,
        rows: Tensor,
        update: LowRank | None = None,
        onto: Tensor | None = None,
        out: Tensor | None = None,
        between: Tensor | None = None,
    ) -> Tensor:
        """Return `onto + rows @ (weights + update)`, in `out` or else in the type of `onto`.

        `between` gets `rows @ update.down`.
        """
        if out is None:
            like = rows if onto is None else onto
            out = like.new_empty(rows.shape[0], self.columns)
        self.multiply(rows, update, onto, out, between)
        return out

    @abstractmethod
    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        """Write what `times` returns to `out`."""

    @property
    @abstractmethod
    def transposed(self) -> "Weights":
        """The matrix of the backward pass."""


class _TorchWeights(Weights):
    """Weights whose product, update and sum are separate operations."""

    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        room = out if out.dtype == rows.dtype else rows.new_empty(out.shape)
        product = self._product(rows, room)
        if update:
            update.add_to(product, rows, between)
        if onto is not None:
            torch.add(onto, product, out=out)
        elif product is not out:
            out.copy_(product)

    @abstractmethod
    def _product(self, rows: Tensor, room: Tensor) -> Tensor:
        """Return `rows @ weights`, in `room` if that saves a copy."""


class Unpacked(_TorchWeights):
    """The weights of linear layers, where the model holds them. Their outputs are side by side."""

    def __init__(self, matrices: Sequence[Tensor]) -> None:
        self.matrices = matrices
        self.columns = sum(len(matrix) for matrix in matrices)

    @property
    def transposed(self) -> Weights:
        return _UnpackedTransposed(self)

    def _product(self, rows: Tensor, room: Tensor) -> Tensor:
        pieces = _pieces(self.matrices, rows.dtype)
        parts = room.split([len(piece) for piece in pieces], dim=1)
        for piece, part in zip(pieces, parts, strict=True):
            torch.mm(rows, piece.to(rows.dtype).T, out=part)
        return room


class _UnpackedTransposed(_TorchWeights):
    def __init__(self, original: Unpacked) -> None:
        self._original = original
        self.columns = original.matrices[0].shape[1]

    @property
    def transposed(self) -> Weights:
        return self._original

    def _product(self, rows: Tensor, room: Tensor) -> Tensor:
        matrices = self._original.matrices
        parts = rows.split([len(matrix) for matrix in matrices], dim=1)
        torch.mm(parts[0], matrices[0].to(rows.dtype), out=room)
        for part, matrix in zip(parts[1:], matrices[1:], strict=True):
            room.addmm_(part, matrix.to(rows.dtype))
        return room


def _pieces(matrices: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """Split the matrices by rows if a CPU has to convert them to `dtype`."""
    if not matrices[0].is_cpu or matrices[0].dtype == dtype:
        return matrices
    rows = max(_CONVERTED_AT_ONCE // matrices[0].shape[1], 1)
    return [piece for matrix in matrices for piece in matrix.split(rows)]


class Reordered(_TorchWeights):
    """A copy in the layout that oneDNN would else make for each matmul in bf16. It uses AMX."""

    def __init__(self, original: Unpacked) -> None:
        self._original = original
        self.columns = original.columns
        stacked = torch.cat([matrix.bfloat16() for matrix in original.matrices])
        self._reordered = torch.ops.mkldnn._reorder_linear_weight(stacked, 64)

    @property
    def transposed(self) -> Weights:
        return self._original.transposed

    def _product(self, rows: Tensor, room: Tensor) -> Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        product: Tensor = linear(rows, self._reordered, None, "none", [], "")
        return product
