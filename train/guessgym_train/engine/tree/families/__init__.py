"""The families of models whose layers are fused, with a file for each.

Each file has a function that says how a decoder layer is built, as a `LayerDesign`, or returns None
for a layer that must run its own forward pass.
"""

from collections.abc import Callable

from torch import nn

from guessgym_train.engine.tree.families import gemma3, granite, lfm2, llama
from guessgym_train.engine.tree.fused.branch import LayerDesign

_DESIGNS: dict[str, Callable[[nn.Module], LayerDesign | None]] = {
    "LlamaDecoderLayer": llama.llama_design,
    "MistralDecoderLayer": llama.mistral_design,
    "Qwen2DecoderLayer": llama.qwen2_design,
    "Qwen3DecoderLayer": llama.qwen3_design,
    "GraniteDecoderLayer": granite.granite_design,
    "GraniteMoeHybridDecoderLayer": granite.granite4_design,
    "Gemma3DecoderLayer": gemma3.gemma3_design,
    "Lfm2DecoderLayer": lfm2.lfm2_design,
}


def design_of(layer: nn.Module) -> LayerDesign | None:
    """Return how the layer is built, if it is of a fused family and has that family's own parts."""
    describe = _DESIGNS.get(type(layer).__name__)
    if describe is None or not _has_own_parts(layer):
        return None
    return describe(layer)


def _has_own_parts(layer: nn.Module) -> bool:
    """Tell whether no block or norm has been swapped or wrapped, as by PEFT's `modules_to_save`."""
    parts = list(layer.children())
    for block in layer.children():
        parts += [part for name, part in block.named_children() if name.endswith("norm")]
    return all(type(part).__module__ == type(layer).__module__ for part in parts)
