"""Noticing that a model has changed, however a user's script changed it."""

from typing import NamedTuple

from torch import Tensor, nn

from guessgym_train.engine.tree.kernels.packing import checksums

_ADAPTER_STATE = ("training", "scaling", "_active_adapter", "_disable_adapters", "merged_adapters")


class Fingerprint(NamedTuple):
    """While this stays the same, so does what a model computes."""

    step: int
    model_id: int
    adapters: list[str]
    weights: bytes

    @classmethod
    def of(cls, model: nn.Module, step: int) -> "Fingerprint":
        """Take the fingerprint of a model at an optimizer step."""
        adapters: list[str] = []
        tensors: dict[Tensor | None, None] = {}  # an ordered set, since weights may be tied
        for module in model.modules():
            attributes = vars(module)
            adapters += [str(attributes[name]) for name in _ADAPTER_STATE if name in attributes]
            for tensor in (*module._parameters.values(), *module._buffers.values()):
                tensors[tensor] = None
        sums = checksums([tensor for tensor in tensors if tensor is not None])
        return cls(step, id(model), adapters, sums.cpu().numpy().tobytes())
