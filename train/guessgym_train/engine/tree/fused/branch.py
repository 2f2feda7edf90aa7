"""Half of a decoder layer: a norm, a matmul, an operation and a matmul, added to the state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from guessgym_train.engine.tree.activations import Activations, Layout, RowType
from guessgym_train.engine.tree.fused.operations import LayerPass, Norm, Operation
from guessgym_train.engine.tree.projection import Gradients, Linear, Projection, linear_of


class BranchDesign(NamedTuple):
    """`state + multiplier * output_norm(second(operation(first(norm(state)))))`."""

    norm: Norm
    first: Sequence[nn.Module]  # linear layers, whose outputs stand side by side
    operation: Operation
    second: nn.Module
    output_norm: Norm | None = None
    multiplier: float = 1.0

    def linears(self) -> list[Linear] | None:
        """Return what `first` and then `second` compute, unless one is more than plain LoRA."""
        linears = []
        for module in (*self.first, self.second):
            linear = linear_of(module)
            if linear is None:
                return None
            linears.append(linear)
        return linears


class LayerDesign(NamedTuple):
    """A decoder layer, whose first branch mixes positions and whose second treats each alone."""

    mixer: BranchDesign
    mlp: BranchDesign


class Branch:
    """A `BranchDesign` that multiplies in `dtype`. It holds until the weights change."""

    def __init__(self, design: BranchDesign, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        self._norm = design.norm
        self._first = Projection(linears[:-1], dtype)
        self._operation = design.operation
        self._second = Projection(linears[-1:], dtype)
        self._output_norm = design.output_norm
        self._multiplier = design.multiplier
        self._dtype = dtype
        self._inner_rows = RowType(sum(self._first.widths), dtype)

    def weights(self) -> list[Tensor]:
        """Return every weight that it reads, trained or not."""
        weights = [self._norm.weight, *self._first.weights(), *self._second.weights()]
        if self._output_norm:
            weights.append(self._output_norm.weight)
        return weights + self._operation.weights()

    def layout(self, state: RowType) -> Layout:
        """Return the width and type of each activation that `backward` can use."""
        projected = RowType(state.width, self._dtype) if self._output_norm else None
        return Layout(self._inner_rows, projected, state)

    def forward(self, run: LayerPass, state: Tensor, into: Activations) -> Activations:
        """Compute the activations. Each is written to its place in `into`, if it has one."""
        inner = self._inner(run, state, into.inner)
        operated = self._operation.forward(run, inner)
        if not self._output_norm and self._multiplier == 1:
            # The matmul adds the state as it goes, which saves a pass over memory.
            return Activations(inner, None, self._second.forward(operated, state, into.output))
        projected = self._second.forward(operated, out=into.projected)
        update = projected
        if self._output_norm:
            update = self._output_norm.forward(run.kernels, projected, state.dtype)
        output = torch.empty_like(state) if into.output is None else into.output
        torch.add(state, update, alpha=self._multiplier, out=output)
        return Activations(inner, projected if self._output_norm else None, output)

    def backward(
        self, run: LayerPass, state: Tensor, kept: Activations, gradient: Tensor, found: Gradients
    ) -> Tensor:
        """Add the weights' gradients to `found`, and return that of `state`.

        Any activation that was not `kept` is computed again.
        """
        inner = self._inner(run, state) if kept.inner is None else kept.inner.to(self._dtype)
        update_gradient = gradient if self._multiplier == 1 else gradient * self._multiplier
        if self._output_norm:
            projected = kept.projected
            if projected is None:
                projected = self._second.forward(self._operation.forward(run, inner))
            _, update_gradient = self._output_norm.backward(
                run.kernels, projected, update_gradient, found
            )
        # A matmul's weights need its input, which the step before it gives on its own way back.
        operated_gradient, finish_second = self._second.backward(update_gradient, found)
        operated, inner_gradient = self._operation.backward(run, inner, operated_gradient, found)
        finish_second(operated)
        normed_gradient, finish_first = self._first.backward(inner_gradient, found)
        normed, state_gradient = self._norm.backward(
            run.kernels, state, normed_gradient, found, onto=gradient
        )
        finish_first(normed)
        return state_gradient

    def _inner(self, run: LayerPass, state: Tensor, out: Tensor | None = None) -> Tensor:
        normed = self._norm.forward(run.kernels, state, self._dtype)
        return self._first.forward(normed, out=out)
