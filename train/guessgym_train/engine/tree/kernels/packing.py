"""A second copy of a small model's frozen weights, in the form that a CPU multiplies fastest."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guessgym_train.engine.tree.kernels import library
from guessgym_train.engine.tree.kernels.panels import Panels

_COPIES = WeakIdKeyDictionary()  # by the first weight


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or bool(torch.version.hip)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """That of autocast, unless a CPU would emulate it: float32 is then faster, and exact."""
    device = weight.device
    if torch.is_autocast_enabled(device.type) and (not weight.is_cpu or has_native_bf16(device)):
        return torch.get_autocast_dtype(device.type)
    return weight.dtype


class Reordered:
    """In the layout that oneDNN would else make for each matmul in bf16. Only it uses AMX."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)

    def times(self, rows: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._weight, None, "none", [], ""
        )
        return output


def packed(weights: Sequence[Tensor], dtype: torch.dtype, most: int) -> Panels | Reordered | None:
    """For `rows @ cat(weights).T` in `dtype`, if they have at most `most` numbers."""
    first = weights[0]
    if not first.is_cpu or any(weight.requires_grad for weight in weights):
        return None
    if sum(weight.numel() for weight in weights) > most:
        return None
    state = checksums(weights)
    if first not in _COPIES or not state.equal(_COPIES[first][0]):
        _COPIES[first] = state, {}
    copies: dict[object, Panels | Reordered | None] = _COPIES[first][1]
    if (key := (dtype, library.load())) not in copies:
        copies[key] = _pack(weights, dtype)
    return copies[key]


def checksums(weights: Iterable[Tensor]) -> Tensor:
    """Of every bit of each row, since a write to `.data` leaves a tensor's version as it is."""
    sums = []
    for weight in weights:
        raw = weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1).view(torch.uint8)
        whole = raw.shape[1] % 8 == raw.storage_offset() % 8 == 0
        sums.append((raw.view(torch.int64) if whole else raw).sum(dim=1))
    return torch.cat([each.to(sums[0].device) for each in sums])


def _pack(weights: Sequence[Tensor], dtype: torch.dtype) -> Panels | Reordered | None:
    kernels = library.load() if weights[0].dtype in (torch.float32, torch.bfloat16) else None
    if dtype == torch.bfloat16 and has_native_bf16(weights[0].device):
        even = not any(size % 2 for weight in weights for size in weight.shape)
        if kernels and kernels.has_pairs and even and not torch.cpu._is_amx_tile_supported():
            return Panels(torch.cat(list(weights)).T, dtype)
        if torch.backends.mkldnn.is_available():
            return Reordered(torch.cat([weight.to(dtype) for weight in weights]))
    parts = (part for weight in weights for part in weight.split(1024))
    exact = (part.bfloat16().to(part).equal(part) for part in parts)
    # As those of a bf16 checkpoint are, also when they are loaded in float32.
    if dtype == torch.float32 and kernels and all(exact):
        return Panels(torch.cat([weight.bfloat16().T for weight in weights], dim=1), dtype)
    return None
