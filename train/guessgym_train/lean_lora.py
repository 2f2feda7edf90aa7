"""PEFT's LoRA layer with the same arithmetic in fewer passes over memory."""

from types import MethodType
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn import functional

from guessgym_train.hardware import processor_name

# For so few rows, as in decoding, MKL is up to twice as fast with the weight first.
_FEW_ROWS = range(4, 33) if "Intel" in processor_name() else range(2, 17)


def use_lean_lora(model: Any) -> None:
    for layer in model.modules():
        if (
            type(layer) is Linear
            and type(layer.base_layer) is torch.nn.Linear
            and not layer.lora_variant
            and not any(layer.lora_bias.values())
            and all(isinstance(drop, torch.nn.Identity) for drop in layer.lora_dropout.values())
        ):
            layer.forward = MethodType(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged or len(layer.active_adapters) != 1:
        return Linear.forward(layer, inputs)
    [name] = layer.active_adapters
    base, rows = layer.base_layer, inputs.flatten(0, -2)
    if len(rows) in _FEW_ROWS and rows.is_cpu and rows.dtype == torch.float32 and base.bias is None:
        output = (base.weight @ rows.T).T.contiguous()
    else:
        output = functional.linear(rows, base.weight, base.bias)
    down = layer.lora_A[name].weight.to(output.dtype)
    up = layer.lora_B[name].weight.to(output.dtype)
    output.addmm_(functional.linear(rows.to(output.dtype), down) * layer.scaling[name], up.T)
    return output.unflatten(0, inputs.shape[:-1])
