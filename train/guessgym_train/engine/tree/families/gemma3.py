"""Gemma 3, which norms each branch's output too, and gates with GELU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from transformers.activations import GELUTanh

from guessgym_train.engine.tree.fused.branch import BranchDesign, LayerDesign
from guessgym_train.engine.tree.fused.operations import Attention, GeluGate, Norm

if TYPE_CHECKING:
    from transformers.models.gemma3.modeling_gemma3 import Gemma3DecoderLayer, Gemma3RMSNorm


def gemma3_design(layer: Gemma3DecoderLayer) -> LayerDesign | None:
    """Describe a sliding or a full layer. The model hands each kind its own rotary embedding."""
    attention = layer.self_attn
    mlp = layer.mlp
    if type(mlp.act_fn) is not GELUTanh:
        return None
    head_norms = _norm(attention.q_norm), _norm(attention.k_norm)
    return LayerDesign(
        BranchDesign(
            norm=_norm(layer.input_layernorm),
            first=[attention.q_proj, attention.k_proj, attention.v_proj],
            operation=Attention(attention, attention.sliding_window, head_norms),
            second=attention.o_proj,
            output_norm=_norm(layer.post_attention_layernorm),
        ),
        BranchDesign(
            norm=_norm(layer.pre_feedforward_layernorm),
            first=[mlp.gate_proj, mlp.up_proj],
            operation=GeluGate(),
            second=mlp.down_proj,
            output_norm=_norm(layer.post_feedforward_layernorm),
        ),
    )


def _norm(module: Gemma3RMSNorm) -> Norm:
    """Describe one of Gemma's norms, which multiply by `1 + weight`."""
    return Norm(module.weight, module.eps, offset=1.0)
