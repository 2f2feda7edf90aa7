"""A linear layer with its LoRA update, forward and backward, on a row for each node."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

Gradients = dict[Tensor, Tensor]  # by weight

# For so few rows, as in decoding, MKL is up to twice as fast with the weight first.
_FEW_ROWS = range(2, 17)
with suppress(OSError):
    if "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        _FEW_ROWS = range(4, 33)


class Update(NamedTuple):
    """Adds `scale * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    scale: float


class Projection(NamedTuple):
    """Computes in the dtype of the rows that it is given."""

    weight: Tensor
    bias: Tensor | None
    updates: list[Update]

    def weights(self) -> list[Tensor]:
        own = [self.weight] if self.bias is None else [self.weight, self.bias]
        return own + [matrix for update in self.updates for matrix in (update.down, update.up)]

    def forward(self, rows: Tensor) -> Tensor:
        dtype = rows.dtype
        if len(rows) in _FEW_ROWS and rows.is_cpu and dtype == torch.float32:
            output = (self.weight.to(dtype) @ rows.T).T.contiguous()
        else:
            output = functional.linear(rows, self.weight.to(dtype))
        if self.bias is not None:
            output += self.bias
        for down, up, scale in self.updates:
            output.addmm_(functional.linear(rows, down.to(dtype)), up.to(dtype).T, alpha=scale)
        return output

    def backward(
        self, rows: Tensor, gradient: Tensor, found: Gradients, total: Tensor | None = None
    ) -> Tensor:
        """Puts the weights' gradients in `found`, and returns that of `rows`, added to `total`."""
        dtype = rows.dtype
        weight = self.weight.to(dtype)
        total = gradient @ weight if total is None else total.addmm_(gradient, weight)
        if self.weight.requires_grad:
            found[self.weight] = gradient.T @ rows
        if self.bias is not None and self.bias.requires_grad:
            found[self.bias] = gradient.sum(dim=0)
        for down, up, scale in self.updates:
            narrow = (gradient @ up.to(dtype)).mul_(scale)
            total.addmm_(narrow, down.to(dtype))
            found[down] = narrow.T @ rows
            # With the narrow factor first, this takes a third of the time.
            found[up] = (functional.linear(rows, down.to(dtype)).mul_(scale).T @ gradient).T
        return total


def projection_of(module: Any) -> Projection | None:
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
    return Projection(weight, module.bias, updates)
