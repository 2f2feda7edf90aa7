"""Llama, with SmolLM2, and the families that differ from it only in attention: Mistral and Qwen."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import nn
from transformers.activations import SiLUActivation

from guessgym_train.engine.tree.fused.branch import BranchDesign, LayerDesign
from guessgym_train.engine.tree.fused.operations import Attention, Norm, SiluGate

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm
    from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
    from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
    from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer


def llama_design(layer: LlamaDecoderLayer) -> LayerDesign | None:
    """Describe a Llama layer. As in transformers, it ignores a `sliding_window` in its config."""
    return _design(layer, Attention(layer.self_attn))


def mistral_design(layer: MistralDecoderLayer) -> LayerDesign | None:
    """Describe a Mistral layer, whose window is the same in all layers."""
    attention = layer.self_attn
    return _design(layer, Attention(attention, attention.config.sliding_window))


def qwen2_design(layer: Qwen2DecoderLayer) -> LayerDesign | None:
    """Describe a Qwen2 layer, which may have a window of its own."""
    attention = layer.self_attn
    return _design(layer, Attention(attention, attention.sliding_window))


def qwen3_design(layer: Qwen3DecoderLayer) -> LayerDesign | None:
    """Describe a Qwen3 layer, which also norms each head of its queries and keys."""
    attention = layer.self_attn
    head_norms = rms_norm(attention.q_norm), rms_norm(attention.k_norm)
    return _design(layer, Attention(attention, attention.sliding_window, head_norms))


def _design(layer: LlamaDecoderLayer, attention: Attention) -> LayerDesign | None:
    mlp = layer.mlp
    if not is_silu(mlp.act_fn):
        return None
    return LayerDesign(
        attention_branch(layer, attention),
        BranchDesign(
            norm=rms_norm(layer.post_attention_layernorm),
            first=[mlp.gate_proj, mlp.up_proj],
            operation=SiluGate(),
            second=mlp.down_proj,
        ),
    )


def attention_branch(layer: LlamaDecoderLayer, attention: Attention) -> BranchDesign:
    """Describe the first branch of a layer that names its parts as Llama does."""
    module = layer.self_attn
    return BranchDesign(
        norm=rms_norm(layer.input_layernorm),
        first=[module.q_proj, module.k_proj, module.v_proj],
        operation=attention,
        second=module.o_proj,
    )


def rms_norm(module: LlamaRMSNorm) -> Norm:
    """Describe a norm of Llama's kind."""
    return Norm(module.weight, module.variance_epsilon)


def is_silu(activation: nn.Module) -> bool:
    """Tell whether the activation is the one that `SiluGate` computes."""
    return type(activation) in (nn.SiLU, SiLUActivation)
