"""Linear layers with their LoRA updates, forward and backward, on a row for each node."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from guessgym_train.engine.tree.kernels.packing import Reordered, packed
from guessgym_train.engine.tree.kernels.panels import LowRank, Panels, outer

Gradients = dict[Tensor, Tensor]  # by weight
_MOST_PACKED = 2**23  # numbers, so that only small models are held twice


class Update(NamedTuple):
    """Adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    updates: list[Update]


class Projection:
    """Linear layers that read the same rows, with their outputs side by side.

    It holds until the weights change.
    """

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        self._linears, self._dtype = linears, dtype
        self._matrices = [linear.weight for linear in linears]
        self.widths = [len(matrix) for matrix in self._matrices]
        self._packed = packed(self._matrices, dtype, _MOST_PACKED)
        self._paired = isinstance(self._packed, Panels) and self._packed.paired
        # Each with the number of its linear layer.
        self._updates = [(n, each) for n, linear in enumerate(linears) for each in linear.updates]
        self._biases = [(n, each.bias) for n, each in enumerate(linears) if each.bias is not None]
        self._ranks = [len(update.down) for _, update in self._updates]
        if self._updates:
            self._down = torch.cat([update.down for _, update in self._updates]).to(dtype)
            self._up = self._down.new_zeros(len(self._down), sum(self.widths))
            for block, (number, update) in zip(
                self._up.split(self._ranks), self._updates, strict=True
            ):
                block.split(self.widths, dim=1)[number].copy_(update.up.T * update.scale)

    def weights(self) -> list[Tensor]:
        biases = [bias for _, bias in self._biases]
        return self._matrices + biases + [m for _, each in self._updates for m in each[:2]]

    def forward(
        self, rows: Tensor, onto: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """With `onto`, their sum in its type."""
        if out is None:
            out = (rows if onto is None else onto).new_empty(rows.shape[0], sum(self.widths))
        if isinstance(self._packed, Panels) and self._packed.is_faster_for(rows):
            self._packed.times(rows, self._low_rank, onto, out)
        else:
            product = self._times(rows, out if out.dtype == self._dtype else None)
            if self._updates:
                product.addmm_(functional.linear(rows, self._down), self._up)
            out.copy_(product) if onto is None else torch.add(onto, product, out=out)
        for number, bias in self._biases:
            out.split(self.widths, dim=1)[number].add_(bias)
        return out

    def backward(
        self, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """The rows' gradient, and a function of the rows that adds the weights' to `found`."""
        gradient = gradient.to(self._dtype)
        parts, between = gradient.split(self.widths, dim=1), None
        if isinstance(self._packed, Panels) and self._paired:
            between = gradient.new_empty(len(gradient), len(self._down)) if self._updates else None
            total = self._packed.transposed.times(gradient, self._low_rank_back, between=between)
        else:
            total = parts[0] @ self._matrices[0].to(self._dtype)
            for matrix, part in zip(self._matrices[1:], parts[1:], strict=True):
                total.addmm_(part, matrix.to(self._dtype))
            if self._updates:
                each = (parts[n] @ (u.up * u.scale).to(self._dtype) for n, u in self._updates)
                total.addmm_(between := torch.cat(list(each), dim=1), self._down)
        return total, lambda rows: self._find_gradients(rows, parts, between, found)

    @cached_property
    def _low_rank(self) -> LowRank | None:
        return LowRank.of(self._down.T, self._up) if self._updates else None

    @cached_property
    def _low_rank_back(self) -> LowRank | None:
        return LowRank.of(self._up.T, self._down) if self._updates else None

    @cached_property
    def _packed_down(self) -> Panels:
        return Panels(self._down.T, self._dtype)

    def _narrowed(self, rows: Tensor) -> Tensor:
        return self._packed_down.times(rows) if self._paired else (self._down @ rows.T).T

    def _outer(self, narrow: Tensor, wide: Tensor) -> Tensor:
        """With the narrow factor first, a weight's gradient takes a third of the time."""
        return outer(narrow, wide) if self._paired else narrow.T @ wide

    def _times(self, rows: Tensor, out: Tensor | None) -> Tensor:
        if isinstance(self._packed, Reordered):
            return self._packed.times(rows)
        out = rows.new_empty(len(rows), sum(self.widths)) if out is None else out
        for matrix, part in zip(self._matrices, out.split(self.widths, dim=1), strict=True):
            torch.mm(rows, matrix.to(self._dtype).T, out=part)
        return out

    def _find_gradients(
        self, rows: Tensor, parts: Sequence[Tensor], between: Tensor | None, found: Gradients
    ) -> None:
        """`between` is the gradient between `down` and `up`."""
        for (weight, bias, _), part in zip(self._linears, parts, strict=True):
            if weight.requires_grad:
                add_to(found, weight, part.T @ rows)
            if bias is not None and bias.requires_grad:
                add_to(found, bias, part.sum(dim=0))
        if between is not None:
            narrows = self._narrowed(rows).split(self._ranks, dim=1)
            for narrow, (number, (_, up, scale)) in zip(narrows, self._updates, strict=True):
                add_to(found, up, self._outer(narrow, parts[number]).T.to(up.dtype).mul_(scale))
            for_downs = self._outer(between, rows).split(self._ranks)
            for (_, update), gradient in zip(self._updates, for_downs, strict=True):
                add_to(found, update.down, gradient)


def add_to(found: Gradients, weight: Tensor, gradient: Tensor) -> None:
    found[weight] = found[weight].add_(gradient) if weight in found else gradient.to(weight.dtype)


def linear_of(module: Any) -> Linear | None:
    """What the module computes with its present adapters, unless that is more than plain LoRA."""
    updates = []
    if type(module) is lora.Linear:
        if module.merged or module.lora_variant or any(module.lora_bias.values()):
            return None
        for name in () if module.disable_adapters else module.active_adapters:
            if name in module.r:
                if module.training and getattr(module.lora_dropout[name], "p", 0):
                    return None
                down, up = module.lora_A[name].weight, module.lora_B[name].weight
                updates.append(Update(down, up, module.scaling[name]))
        module = module.base_layer
    if type(module) is not nn.Linear or type(weight := module.weight) is not nn.Parameter:
        return None
    return Linear(weight, module.bias, updates)
