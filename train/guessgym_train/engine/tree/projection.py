"""Linear layers with their LoRA updates, forward and backward, on a row for each node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from guessgym_train.engine.tree.kernels.matmul import matmul
from guessgym_train.engine.tree.kernels.packing import packed

Gradients = dict[Tensor, Tensor]  # by weight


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

    def __init__(self, linears: Sequence[Linear], dtype: torch.dtype, long_replies: bool) -> None:
        self._linears, self._dtype = linears, dtype
        self._matrices = [linear.weight for linear in linears]
        self.widths = [len(matrix) for matrix in self._matrices]
        self._packed = packed(self._matrices, dtype, long_replies)
        # Each with the number of its linear layer.
        self._updates = [(n, each) for n, linear in enumerate(linears) for each in linear.updates]
        self._ranks = [len(update.down) for _, update in self._updates]
        if self._updates:
            self._down = torch.cat([update.down for _, update in self._updates]).to(dtype)
            self._up = self._down.new_zeros(len(self._down), sum(self.widths))
            for block, (number, update) in zip(
                self._up.split(self._ranks), self._updates, strict=True
            ):
                block.split(self.widths, dim=1)[number].copy_(update.up.T * update.scale)

    def weights(self) -> list[Tensor]:
        biases = [linear.bias for linear in self._linears if linear.bias is not None]
        return self._matrices + biases + [m for _, each in self._updates for m in each[:2]]

    def forward(self, rows: Tensor) -> Tensor:
        output = self._packed(rows) if self._packed else matmul(rows, self._matrices)
        for number, linear in enumerate(self._linears):
            if linear.bias is not None:
                output.split(self.widths, dim=1)[number].add_(linear.bias)
        if self._updates:
            output.addmm_(functional.linear(rows, self._down), self._up)
        return output

    def backward(self, rows: Tensor, gradients: Sequence[Tensor], found: Gradients) -> Tensor:
        """From each layer's gradient, puts the weights' in `found` and returns that of `rows`."""
        total = gradients[0] @ self._matrices[0].to(self._dtype)
        for matrix, gradient in zip(self._matrices[1:], gradients[1:], strict=True):
            total.addmm_(gradient, matrix.to(self._dtype))
        for (weight, bias, _), gradient in zip(self._linears, gradients, strict=True):
            if weight.requires_grad:
                found[weight] = gradient.T @ rows
            if bias is not None and bias.requires_grad:
                found[bias] = gradient.sum(dim=0)
        if self._updates:
            total.addmm_(self._updates_back(rows, gradients, found), self._down)
        return total

    def _updates_back(self, rows: Tensor, gradients: Sequence[Tensor], found: Gradients) -> Tensor:
        """Returns the gradient between `down` and `up`."""
        # With the narrow factor first, a weight's gradient takes a third of the time.
        narrows, parts = (self._down @ rows.T).split(self._ranks), []
        for narrow, (number, (_, up, scale)) in zip(narrows, self._updates, strict=True):
            found[up] = (narrow @ gradients[number]).T.to(up.dtype).mul_(scale)
            parts.append(gradients[number] @ (up * scale).to(self._dtype))
        between = torch.cat(parts, dim=1)
        downs = (update.down for _, update in self._updates)
        found.update(zip(downs, (between.T @ rows).split(self._ranks), strict=True))
        return between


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
