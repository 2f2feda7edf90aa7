"""LFM2, in which most layers have a short gated convolution in place of attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor, nn

from guessgym_train.engine.tree.families.llama import rms_norm
from guessgym_train.engine.tree.fused.branch import BranchDesign, LayerDesign
from guessgym_train.engine.tree.fused.operations import Attention, GatedConvolution, SiluGate
from guessgym_train.engine.tree.tree_pass import TreePass

if TYPE_CHECKING:
    from transformers.models.lfm2.modeling_lfm2 import Lfm2DecoderLayer, Lfm2ShortConv


def lfm2_design(layer: Lfm2DecoderLayer) -> LayerDesign:
    """Describe a layer of either kind."""
    mlp = layer.feed_forward
    return LayerDesign(
        _attention_branch(layer) if layer.is_attention_layer else _convolution_branch(layer),
        BranchDesign(
            norm=rms_norm(layer.ffn_norm),
            first=[mlp.w1, mlp.w3],
            operation=SiluGate(),
            second=mlp.w2,
        ),
    )


def _attention_branch(layer: Lfm2DecoderLayer) -> BranchDesign:
    attention = layer.self_attn
    head_norms = rms_norm(attention.q_layernorm), rms_norm(attention.k_layernorm)
    return BranchDesign(
        norm=rms_norm(layer.operator_norm),
        first=[attention.q_proj, attention.k_proj, attention.v_proj],
        operation=Attention(attention, head_norms=head_norms),
        second=attention.out_proj,
    )


def _convolution_branch(layer: Lfm2DecoderLayer) -> BranchDesign:
    block = layer.conv
    return BranchDesign(
        norm=rms_norm(layer.operator_norm),
        first=[block.in_proj],
        operation=GatedConvolution(block.conv),
        second=block.out_proj,
    )


def convolution_blocks(layer: nn.Module) -> list[nn.Module]:
    """Return the parts of a layer that need `convolve_on_tree` if the layer is not fused."""
    return [part for part in layer.children() if type(part).__name__ == "Lfm2ShortConv"]


def convolve_on_tree(
    block: Lfm2ShortConv, hidden_states: Tensor, tree_pass: TreePass, **_: object
) -> Tensor:
    """Take the place of the block's own `forward`, which would read neighbours for ancestors."""
    inner = block.in_proj(hidden_states)[0]
    convolved = GatedConvolution(block.conv).on_tree(tree_pass, inner)
    return block.out_proj(convolved[None])
