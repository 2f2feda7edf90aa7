"""A model's sizes and weights, under the names and in the order that llama.cpp expects."""

from collections.abc import Iterator

import gguf
import torch
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, LlamaFileType
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

# Each of transformers' model types, with the architecture that computes the same in llama.cpp.
_ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "granite": MODEL_ARCH.GRANITE,
    "granitemoehybrid": MODEL_ARCH.GRANITE,  # Granite 4.0, if it is dense
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
}
# These rotate neighbouring features, where transformers pairs the two halves of a head.
_ROTATE_NEIGHBOURS = (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE)
_QUANTIZATIONS = {
    "f16": (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (GGMLQuantizationType.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_HEADROOM = 16  # It is a power of two, so that scaling by it is exact.


def obstacle(config: PretrainedConfig) -> str | None:
    """Say what keeps this model from being written, as the end of a sentence about it."""
    architecture = _ARCHITECTURES.get(config.model_type)
    if architecture is None:
        return f"is of the family {config.model_type}"
    if config.model_type == "granitemoehybrid":
        is_dense = not config.num_local_experts and set(config.layer_types) == {"full_attention"}
        if not is_dense or config.position_embedding_type != "rope":
            return "has experts or Mamba layers"
    if config.hidden_act != "silu":
        return f"has the activation {config.hidden_act}"
    if architecture == MODEL_ARCH.QWEN3 and config.attention_bias:
        return "has biases in its attention"
    scaling = config.rope_parameters["rope_type"]
    only_divides_frequencies = architecture == MODEL_ARCH.LLAMA and scaling in ("llama3", "linear")
    if scaling != "default" and not only_divides_frequencies:
        return f"scales its positions by {scaling}"
    return None


def architecture_of(config: PretrainedConfig) -> str:
    """Return llama.cpp's name for the model's architecture."""
    return gguf.MODEL_ARCH_NAMES[_ARCHITECTURES[config.model_type]]


def context_length(config: PretrainedConfig) -> int:
    """Return the most tokens of a chat. llama.cpp slides no window in these architectures."""
    positions: int = config.max_position_embeddings
    if config.model_type == "llama":  # transformers ignores its window too
        return positions
    return min(positions, getattr(config, "sliding_window", None) or positions)


def add_model(writer: GGUFWriter, model: PreTrainedModel, quantize: str) -> None:
    """Add the sizes and the tensors of a plain model in float32."""
    matrix_type, file_type = _QUANTIZATIONS[quantize]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(writer, model)
    for name, weight in _tensors(model):
        if matrix_type == GGMLQuantizationType.F16:
            weight = _with_headroom(name, weight)
        stored_type = _stored_type(weight, matrix_type)
        writer.add_tensor(name, gguf.quantize(weight.numpy(), stored_type), raw_dtype=stored_type)


def _add_sizes(writer: GGUFWriter, model: PreTrainedModel) -> None:
    config = model.config
    writer.add_context_length(context_length(config))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(
        getattr(config, "shared_intermediate_size", config.intermediate_size)
    )
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_size(model))
    writer.add_value_length(_head_size(model))
    writer.add_rope_dimension_count(_head_size(model))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    if _ARCHITECTURES[config.model_type] == MODEL_ARCH.GRANITE:
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor under llama.cpp's name. A head that is tied to the embedding has none."""
    config = model.config
    architecture = _ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for own_name, weight in _as_in_llama(model):
        if architecture in _ROTATE_NEIGHBOURS and (
            ".q_proj." in own_name or ".k_proj." in own_name
        ):
            weight = _with_pairs_side_by_side(weight, _head_size(model))
        name = names.get_name(own_name, try_suffixes=(".weight", ".bias"))
        assert name, own_name
        yield name, weight.detach().contiguous()
    if config.rope_parameters["rope_type"] != "default":
        yield "rope_freqs.weight", _frequency_divisors(model)


def _as_in_llama(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters, with Granite 4.0's feed-forward layer in Llama's three parts."""
    for name, weight in model.named_parameters():
        if "shared_mlp.input_linear" in name:
            gate, up = weight.chunk(2)
            yield name.replace("shared_mlp.input_linear", "mlp.gate_proj"), gate
            yield name.replace("shared_mlp.input_linear", "mlp.up_proj"), up
        else:
            yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight


def _with_headroom(name: str, weight: Tensor) -> Tensor:
    """Scale the inside of the feed-forward layers down, and leave their results as they are.

    llama.cpp rounds the input of an f16 matrix to f16, which ends at 65,504. At a chat's first
    token, a trained Granite passes that inside some layers, and every reply would be nonsense.
    """
    if ".ffn_up." in name:
        return weight / _HEADROOM
    if name.endswith(".ffn_down.weight"):
        return weight * _HEADROOM
    return weight


def _with_pairs_side_by_side(weight: Tensor, head_size: int) -> Tensor:
    """Reorder each head's rows from a₁ a₂ … b₁ b₂ … to a₁ b₁ a₂ b₂ …"""
    by_halves = weight.unflatten(0, (-1, 2, head_size // 2))
    return by_halves.transpose(1, 2).reshape(weight.shape)


def _frequency_divisors(model: PreTrainedModel) -> Tensor:
    """Return by how much the model has slowed each frequency of its rotary embedding."""
    head_size = _head_size(model)
    exponents = torch.arange(0, head_size, 2) / head_size
    unscaled = model.config.rope_parameters["rope_theta"] ** -exponents
    divisors: Tensor = unscaled / model.model.rotary_emb.inv_freq
    return divisors


def _head_size(model: PreTrainedModel) -> int:
    return int(model.model.layers[0].self_attn.head_dim)


def _stored_type(weight: Tensor, matrix_type: GGMLQuantizationType) -> GGMLQuantizationType:
    if weight.ndim == 1:  # llama.cpp computes with norms and biases only in float32
        return GGMLQuantizationType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return matrix_type if weight.shape[-1] % block_size == 0 else GGMLQuantizationType.F16
