"""How large a model is, and how much memory training it takes, from its config alone."""

import copy

import torch
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)

from guessgym_train.engine.tree.families import design_of
from guessgym_train.engine.tree.forward import decoder_layers
from guessgym_train.models.loading import loading, sees

_MB = 2**20
_PROCESS_MB = 1000  # Python, the libraries and their scratch space
_BYTES_PER_TRAINED_WEIGHT = 16  # in float32: itself, its gradient and the optimizer's two moments


def parameter_count(config: PretrainedConfig, *, trust_remote_code: bool = False) -> int:
    """Return how many weights the model has. Tied weights count once."""
    model = _without_weights(config, trust_remote_code)
    return sum(weight.numel() for weight in model.parameters())


def is_fused(config: PretrainedConfig, *, trust_remote_code: bool = False) -> bool:
    """Return whether all of the model's layers are of a fused family."""
    model = _without_weights(config, trust_remote_code)
    return all(design_of(layer) for layer in decoder_layers(model))


def estimated_memory_mb(
    config: PretrainedConfig,
    dtype: torch.dtype,
    *,
    quantized: bool,
    lora_layers: int,
    tree_token_budget: int,
    prefix_cache_mb: float,
    lora_r: int = 32,
    trust_remote_code: bool = False,
) -> float:
    """Estimate a training run's peak memory, with a full cache and replies of a few dozen tokens.

    The arguments are the settings of the same names. `quantized` says that the decoder layers'
    frozen matrices take one byte a weight.
    """
    model = _without_weights(config, trust_remote_code)
    layers = decoder_layers(model)
    adapted_layers = layers[-lora_layers:] if lora_layers else layers

    weight_bytes = sum(weight.numel() for weight in model.parameters()) * dtype.itemsize
    if quantized:
        quantized_weights = sum(matrix.numel() for matrix in _matrices(layers))
        weight_bytes -= quantized_weights * (dtype.itemsize - 1)

    adapter_weights = lora_r * sum(sum(matrix.shape) for matrix in _matrices(adapted_layers))
    adapter_bytes = adapter_weights * _BYTES_PER_TRAINED_WEIGHT

    # Only the layers that gradients pass through keep their activations.
    kept_per_token = len(adapted_layers) * _activations_per_token(config)
    activation_bytes = tree_token_budget * kept_per_token * dtype.itemsize

    # The cache holds the work of the frozen layers below the adapter, if there are any.
    cache_mb = prefix_cache_mb if len(adapted_layers) < len(layers) else 0
    return _PROCESS_MB + (weight_bytes + adapter_bytes + activation_bytes) / _MB + cache_mb


def _without_weights(config: PretrainedConfig, trust_remote_code: bool) -> PreTrainedModel:
    """Build the model on PyTorch's meta device, where tensors have shapes and take no memory."""
    auto_class = AutoModelForImageTextToText if sees(config) else AutoModelForCausalLM
    with loading(config.name_or_path), torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def _matrices(layers: list[nn.Module]) -> list[nn.Parameter]:
    return [weight for layer in layers for weight in layer.parameters() if weight.ndim == 2]


def _activations_per_token(config: PretrainedConfig) -> int:
    """Return about how many numbers a layer keeps of each token for the backward pass."""
    text_config = config.get_text_config()
    hidden_size: int = text_config.hidden_size
    mlp_size = getattr(text_config, "intermediate_size", None)
    if not isinstance(mlp_size, int):  # some families have none, or one for each layer
        mlp_size = 4 * hidden_size
    return 4 * hidden_size + 3 * mlp_size
