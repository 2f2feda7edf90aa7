"""Which of a model's layers get a LoRA adapter."""

from collections.abc import Iterable

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from guessgym_train.engine.tree.forward import decoder_layers

# A small change to a router sends tokens to other experts, so that replies change by leaps.
_ROUTERS = {"gate", "router", "shared_expert_gate"}
# Mamba's kernels read these weights directly, and would pass an adapter by.
_READ_BY_MAMBA = {"out_proj", "dt_proj"}
# PEFT takes these names to mean every expert of every layer too, whatever depths it is given.
_SHARED_WITH_EXPERTS = {"gate_proj", "up_proj", "down_proj"}
_VISION_MODULES = ".*(vision_model|vision_tower|connector).*"


def lora_config(
    model: PreTrainedModel, rank: int, alpha: int, modules: list[str] | None, top_layers: int
) -> LoraConfig:
    """Describe an adapter on the `top_layers` last decoder layers, or on all of them for 0.

    It adapts the named `modules`, or by default every linear layer that can take an adapter.
    """
    layers = decoder_layers(model)
    linear_layers = _adaptable_layers(layers)
    if modules is None or modules == ["all-linear"]:
        modules = sorted(linear_layers)
    depths = None
    if 0 < top_layers < len(layers):
        depths = list(range(len(layers) - top_layers, len(layers)))
    has_vision_tower = hasattr(model.config, "vision_config")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=modules,
        layers_to_transform=depths,
        exclude_modules=_VISION_MODULES if has_vision_tower else None,
        # GPT-2 stores its weights transposed.
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in linear_layers.values()),
    )


def _adaptable_layers(layers: Iterable[nn.Module]) -> dict[str, nn.Module]:
    """Return one linear layer for each name, such as `q_proj`, that an adapter should target."""
    adaptable = {}
    left_out: set[str] = set()
    for layer in layers:
        for path, module in layer.named_modules():
            names = path.split(".")
            if hasattr(module, "A_log"):
                left_out |= _READ_BY_MAMBA
            if names[-1] == "experts":
                left_out |= _SHARED_WITH_EXPERTS
            if isinstance(module, nn.Linear | Conv1D) and _ROUTERS.isdisjoint(names):
                adaptable[names[-1]] = module
    return {name: layer for name, layer in adaptable.items() if name not in left_out}
