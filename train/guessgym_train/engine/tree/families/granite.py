"""Granite, which is Llama with both branches scaled by `residual_multiplier`.

Its other multipliers are outside the layers, except that of attention, which is the usual scale.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from guessgym_train.engine.tree.families import llama
from guessgym_train.engine.tree.fused.branch import BranchDesign, LayerDesign
from guessgym_train.engine.tree.fused.operations import Attention, SiluGate

if TYPE_CHECKING:
    from transformers.models.granite.modeling_granite import GraniteDecoderLayer
    from transformers.models.granitemoehybrid.modeling_granitemoehybrid import (
        GraniteMoeHybridDecoderLayer,
    )


def granite_design(layer: GraniteDecoderLayer) -> LayerDesign | None:
    """Describe a layer of Granite 3, whose parts have Llama's names."""
    design = llama.llama_design(layer)
    return None if design is None else _scaled(design, layer.residual_multiplier)


def granite4_design(layer: GraniteMoeHybridDecoderLayer) -> LayerDesign | None:
    """Describe a layer of Granite 4.0, if it has rotary attention and no experts."""
    attention = layer.self_attn
    mlp = layer.shared_mlp
    if attention is None or attention.config.position_embedding_type != "rope":
        return None
    if layer.has_experts or not llama.is_silu(mlp.activation):
        return None
    design = LayerDesign(
        llama.attention_branch(layer, Attention(attention)),
        BranchDesign(
            norm=llama.rms_norm(layer.post_attention_layernorm),
            first=[mlp.input_linear],  # It gives the gate's columns, and then those of up.
            operation=SiluGate(),
            second=mlp.output_linear,
        ),
    )
    return _scaled(design, layer.residual_multiplier)


def _scaled(design: LayerDesign, multiplier: float) -> LayerDesign:
    return LayerDesign(*(branch._replace(multiplier=multiplier) for branch in design))
