"""Frozen weights in 8 bits, multiplied with rows that are rounded to 8 bits too.

A few large numbers would leave the rest of a row no precision, so a Hadamard rotation H spreads
them first. A linear layer's weights are held as `H @ (scales * integers) @ H`, with a scale for
each row. As both sides are rotated, one copy serves the forward and the backward pass.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from guessgym_train.engine.tree.kernels import kernels_for, library
from guessgym_train.engine.tree.kernels.low_rank import LowRank
from guessgym_train.engine.tree.kernels.pages import int8_matrix, page_out
from guessgym_train.engine.tree.kernels.plain import ROTATED, hadamard_matrix
from guessgym_train.engine.tree.kernels.weights import Weights

_ROWS_AT_ONCE = 4 * ROTATED  # of weights that are in float32 together


def has_fast_int8(device: torch.device) -> bool:
    """Return whether the device is a CPU with VNNI, on which int8 is much faster than float32."""
    kernels = library.load() if device.type == "cpu" else None
    return kernels is not None and kernels.has_vnni


class QuantizedWeight(nn.Parameter):
    """A linear layer's frozen weight, as it was loaded, whose matmuls use an 8-bit copy.

    In all else it is an ordinary parameter, so the model's modules and names stay as they are.
    """

    compute_dtype = torch.float32  # of the rows that it is multiplied with
    is_exact = False  # while it is, the copy is not used

    @cached_property
    def copies(self) -> dict[int, "Int8Weights"]:
        """The copies that begin with this weight, by how many weights they have side by side."""
        return {}

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Serve the layers that are not fused, which call `functional.linear`."""
        if function is functional.linear:
            return _linear(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def int8_copy(weights: Sequence[QuantizedWeight]) -> "Int8Weights":
    """Return the one copy of these weights with their outputs side by side."""
    copies = weights[0].copies
    if len(weights) not in copies:
        copies[len(weights)] = Int8Weights(weights)
    return copies[len(weights)]


class _Rounded(NamedTuple):
    integers: Tensor  # outputs × inputs, each padded to whole rotations
    scales: Tensor  # 1 × outputs


class Int8Weights(Weights):
    """The 8-bit copy of some linear layers' weights. It is made when it is first multiplied."""

    def __init__(self, weights: Sequence[QuantizedWeight]) -> None:
        self._weights = weights
        self._rounded: _Rounded | None = None
        self.columns = sum(len(weight) for weight in weights)
        self.depth = weights[0].shape[1]

    def rounded(self) -> _Rounded:
        """Return the integers and their scales."""
        if self._weights[0].is_exact:
            raise RuntimeError("This engine was made for 8-bit weights. Make another one.")
        if self._rounded is None:
            self._rounded = _round([weight.detach() for weight in self._weights])
            for weight in self._weights:
                page_out(weight)
        return self._rounded

    def release(self) -> None:
        """Free the copy's memory until it is needed again."""
        self._rounded = None

    @property
    def transposed(self) -> Weights:
        return _Int8Transposed(self)

    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        weights = self.rounded()
        kernels = kernels_for(rows)
        integers, row_scales = kernels.quantize(rows, None)
        kernels.multiply_int8(integers, row_scales, weights.integers.T, weights.scales, onto, out)
        if update:
            update.add_to(out, rows, between)


class _Int8Transposed(Weights):
    """The weights' scales are now along the depth, so the rows take them before being rounded."""

    def __init__(self, original: Int8Weights) -> None:
        self._original = original
        self.columns = original.depth

    @property
    def transposed(self) -> Weights:
        return self._original

    def multiply(
        self,
        rows: Tensor,
        update: LowRank | None,
        onto: Tensor | None,
        out: Tensor,
        between: Tensor | None,
    ) -> None:
        weights = self._original.rounded()
        kernels = kernels_for(rows)
        integers, row_scales = kernels.quantize(rows, weights.scales)
        kernels.multiply_int8(integers, row_scales, weights.integers, None, onto, out)
        if update:
            update.add_to(out, rows, between)


def _round(matrices: Sequence[Tensor]) -> _Rounded:
    """Rotate and round the stacked matrices, a few rows at a time."""
    stacked = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
    outputs, inputs = (size + -size % ROTATED for size in stacked.shape)
    integers = int8_matrix(outputs, inputs, stacked.device)
    scales = stacked.new_empty(outputs, 1, dtype=torch.float32)
    rotation = hadamard_matrix(stacked.device)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        piece = stacked[rows].float()
        piece = functional.pad(piece, (0, 0, 0, -len(piece) % ROTATED))
        piece = (rotation @ piece.unflatten(0, (-1, ROTATED))).flatten(0, 1)
        integers[rows], scales[rows] = kernels_for(piece).quantize(piece, None)
    return _Rounded(integers, scales.view(1, -1))


def _linear(input: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """Take the place of `functional.linear`, whose names these are."""
    if weight.is_exact:
        return functional.linear(input, weight.detach().to(input.dtype), bias)
    output = _Differentiable.apply(input.reshape(-1, input.shape[-1]), int8_copy([weight]))
    output = output.view(*input.shape[:-1], -1)
    return output if bias is None else output + bias


class _Differentiable(torch.autograd.Function):
    """A matmul with 8-bit weights, for autograd."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Int8Weights) -> Tensor:
        ctx.weights = weights
        with torch.autocast(rows.device.type, enabled=False):
            return weights.times(rows.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        with torch.autocast(gradients[0].device.type, enabled=False):
            return ctx.weights.transposed.times(gradients[0].contiguous()), None
