"""Computing with a model's frozen weights in 8 bits, and going back to the exact ones.

Load the model with `dtype="auto"`. Its weights then stay mapped from the checkpoint's files, and
only their 8-bit copies need memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import PreTrainedModel

from guessgym_train.engine.safety import without_adapter
from guessgym_train.engine.tree.kernels.int8 import QuantizedWeight
from guessgym_train.engine.tree.kernels.packing import forget_packed
from guessgym_train.engine.tree.kernels.pages import page_out


def quantize(model: PeftModel | PreTrainedModel, dtype: torch.dtype) -> None:
    """Make the frozen linear layers of a model's decoder and head multiply in 8 bits.

    The model's other frozen weights are converted to `dtype`, in which it then computes. Call
    this once the model has its adapter, and before it has an engine.
    """
    linears = _frozen_linears(model)
    base = without_adapter(model)
    # A tied head's weight is the embedding's too, which is converted.
    left_as_stored = {linear.weight for linear in linears} - {base.get_input_embeddings().weight}
    for weight in base.parameters():
        if weight in left_as_stored or not weight.is_floating_point():
            continue
        # Trained weights lose no precision.
        new_dtype = torch.promote_types(weight.dtype, dtype) if weight.requires_grad else dtype
        if new_dtype != weight.dtype:
            stored = weight.data
            weight.data = stored.to(new_dtype)
            page_out(stored)
    for linear in linears:
        quantized = QuantizedWeight(linear.weight.data, requires_grad=False)
        quantized.compute_dtype = dtype
        linear.weight = quantized


@contextmanager
def unquantized(model: nn.Module) -> Iterator[None]:
    """Let a model compute with its exact weights for a while. Any model may be given.

    An engine keeps what it has computed, so use a new one here, and drop it afterwards. The 8-bit
    copies make room meanwhile, and are made again when they are next needed.
    """
    weights = [
        weight
        for weight in model.parameters()
        if isinstance(weight, QuantizedWeight) and not weight.is_exact
    ]
    for weight in weights:
        weight.is_exact = True
        for copy in weight.copies.values():
            copy.release()
    try:
        yield
    finally:
        for weight in weights:
            weight.is_exact = False
            forget_packed(weight)


def _frozen_linears(model: PeftModel | PreTrainedModel) -> list[nn.Linear]:
    base = without_adapter(model)
    modules = [*base.get_decoder().modules(), *base.get_output_embeddings().modules()]
    # A second adapter, such as a reference, is frozen too, but is no part of the base model.
    of_adapters = set()
    for module in modules:
        if isinstance(module, BaseTunerLayer):
            of_adapters |= set(module.modules()) - {module.get_base_layer()}
    return [
        module
        for module in modules
        if type(module) is nn.Linear
        and type(module.weight) is nn.Parameter
        and not module.weight.requires_grad
        and module not in of_adapters
    ]
