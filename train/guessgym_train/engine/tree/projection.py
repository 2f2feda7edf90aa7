"""Linear layers with their LoRA updates, forward and backward, on a row for each node."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from guessgym_train.engine.tree.kernels.int8 import QuantizedWeight
from guessgym_train.engine.tree.kernels.low_rank import LowRank
from guessgym_train.engine.tree.kernels.matmul import outer
from guessgym_train.engine.tree.kernels.packing import fastest_format

Gradients = dict[Tensor, Tensor]  # by weight
_MOST_PACKED = 2**23  # numbers, so that only small models are held twice


class Update(NamedTuple):
    """One LoRA adapter, which adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class Linear(NamedTuple):
    """What a linear layer computes with."""

    weight: Tensor
    bias: Tensor | None
    updates: list[Update]


class _PlacedUpdate(NamedTuple):
    """An update, and where it lies in the one low-rank update that holds all of a projection's."""

    update: Update
    ranks: slice
    columns: slice


class Projection:
    """Linear layers that read the same rows, with their outputs side by side.

    It holds until the weights change.
    """

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        self._linears = linears
        self._dtype = dtype
        self.widths = [len(linear.weight) for linear in linears]
        ends = accumulate(self.widths, initial=0)
        self._columns = [slice(start, end) for start, end in pairwise(ends)]
        self._matrix = fastest_format([linear.weight for linear in linears], dtype, _MOST_PACKED)
        self._updates = self._place_updates()
        self._low_rank = self._join_updates() if self._updates else None

    def weights(self) -> list[Tensor]:
        """Return every weight that it reads, trained or not."""
        weights = []
        for linear in self._linears:
            weights.append(linear.weight)
            if linear.bias is not None:
                weights.append(linear.bias)
            for update in linear.updates:
                weights += [update.down, update.up]
        return weights

    def forward(
        self, rows: Tensor, onto: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Return the layers' outputs, in `out` if given. With `onto`, they are added to that."""
        out = self._matrix.times(rows, self._low_rank, onto, out)
        for linear, columns in zip(self._linears, self._columns, strict=True):
            if linear.bias is not None:
                out[:, columns].add_(linear.bias)
        return out

    def backward(
        self, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Callable[[Tensor], None]]:
        """Return the rows' gradient, and a function of the rows that adds the weights' to `found`.

        The rows come later since the step before this one computes them on its own way back.
        """
        gradient = gradient.to(self._dtype)
        update = for_narrowed = None
        if self._low_rank:
            update = self._low_rank.transposed
            for_narrowed = gradient.new_empty(len(gradient), update.rank)
        for_rows = self._matrix.transposed.times(gradient, update, between=for_narrowed)
        return for_rows, partial(self._add_gradients, found, gradient, for_narrowed)

    def _place_updates(self) -> list[_PlacedUpdate]:
        placed = []
        start = 0
        for linear, columns in zip(self._linears, self._columns, strict=True):
            for update in linear.updates:
                end = start + len(update.down)
                placed.append(_PlacedUpdate(update, slice(start, end), columns))
                start = end
        return placed

    def _join_updates(self) -> LowRank:
        down = torch.cat([placed.update.down for placed in self._updates]).to(self._dtype)
        up = down.new_zeros(len(down), sum(self.widths))
        for update, ranks, columns in self._updates:
            up[ranks, columns] = update.up.T * update.scale
        return LowRank(down.T, up)

    def _add_gradients(
        self, found: Gradients, gradient: Tensor, for_narrowed: Tensor | None, rows: Tensor
    ) -> None:
        """`for_narrowed` is the gradient of `rows @ down`."""
        for linear, columns in zip(self._linears, self._columns, strict=True):
            if linear.weight.requires_grad:
                add_to(found, linear.weight, gradient[:, columns].T @ rows)
            if linear.bias is not None and linear.bias.requires_grad:
                add_to(found, linear.bias, gradient[:, columns].sum(dim=0))
        if self._low_rank is None or for_narrowed is None:
            return
        narrowed = self._low_rank.narrowed(rows)
        for_downs = outer(for_narrowed, rows)
        for update, ranks, columns in self._updates:
            for_up = outer(narrowed[:, ranks], gradient[:, columns]).T
            add_to(found, update.up, for_up.to(update.up.dtype).mul_(update.scale))
            add_to(found, update.down, for_downs[ranks])


def add_to(found: Gradients, weight: Tensor, gradient: Tensor) -> None:
    """Add to the gradient that has been found for a weight so far."""
    if weight in found:
        found[weight].add_(gradient)
    else:
        found[weight] = gradient.to(weight.dtype)


def linear_of(module: nn.Module) -> Linear | None:
    """Return what a module computes with its present adapters, unless that is more than LoRA."""
    updates: list[Update] | None = []
    if type(module) is lora.Linear:
        updates = _updates_of(module)
        module = module.get_submodule("base_layer")
    if updates is None or type(module) is not nn.Linear:
        return None
    if type(module.weight) not in (nn.Parameter, QuantizedWeight):
        return None
    return Linear(module.weight, module.bias, updates)


def _updates_of(layer: lora.Linear) -> list[Update] | None:
    """Return a layer's active adapters, unless one is merged, a variant, or has bias or dropout."""
    if layer.merged or layer.lora_variant or any(layer.lora_bias.values()):
        return None
    if layer.disable_adapters:
        return []
    updates = []
    for name in layer.active_adapters:
        if name not in layer.r:
            continue
        if layer.training and getattr(layer.lora_dropout[name], "p", 0):
            return None
        down = layer.lora_A[name].weight
        up = layer.lora_B[name].weight
        updates.append(Update(down, up, layer.scaling[name]))
    return updates
