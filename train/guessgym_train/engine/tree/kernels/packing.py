"""Choosing the format in which weights are multiplied fastest, and keeping their copies in it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guessgym_train.engine.tree.kernels import library, matmul
from guessgym_train.engine.tree.kernels.int8 import QuantizedWeight, int8_copy
from guessgym_train.engine.tree.kernels.panels import FloatPanels, PairedPanels
from guessgym_train.engine.tree.kernels.weights import Reordered, Unpacked, Weights


@dataclass
class _Copies:
    """The packed copies of some weights, which hold while the weights have these checksums."""

    checksums: Tensor
    by_kind: dict[tuple[torch.dtype, library.Library | None], Weights] = field(default_factory=dict)


_COPIES = WeakIdKeyDictionary()  # by the first of the weights


def has_native_bf16(device: torch.device) -> bool:
    """Return whether a device multiplies bf16 numbers without emulating that."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return major >= 8 or bool(torch.version.hip)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """Return autocast's type, unless a CPU would emulate it: float32 is then faster, and exact."""
    device = weight.device
    if torch.is_autocast_enabled(device.type) and (not weight.is_cpu or has_native_bf16(device)):
        return torch.get_autocast_dtype(device.type)
    if isinstance(weight, QuantizedWeight):
        return weight.compute_dtype
    return weight.dtype


def fastest_format(weights: Sequence[Tensor], dtype: torch.dtype, most_packed: int) -> Weights:
    """Return `cat(weights).T`, for rows of `dtype`.

    A CPU holds frozen weights a second time, packed, if they have at most `most_packed` numbers.
    """
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if len(quantized) == len(weights) and not quantized[0].is_exact:
        return int8_copy(quantized)
    first = weights[0]
    # Detached, they don't keep their own entry of `_COPIES` alive.
    unpacked = Unpacked([weight.detach() for weight in weights])
    is_trained = any(weight.requires_grad for weight in weights)
    if is_trained or not first.is_cpu or sum(weight.numel() for weight in weights) > most_packed:
        return unpacked
    present = checksums(weights)
    if first not in _COPIES or not present.equal(_COPIES[first].checksums):
        _COPIES[first] = _Copies(present)
    copies: _Copies = _COPIES[first]
    kind = dtype, library.load()
    if kind not in copies.by_kind:
        copies.by_kind[kind] = _pack(unpacked, dtype)
    return copies.by_kind[kind]


def forget_packed(weight: Tensor) -> None:
    """Drop the packed copies that begin with a weight."""
    _COPIES.pop(weight, None)


def checksums(weights: Iterable[Tensor]) -> Tensor:
    """Sum the bits of each row, since a write to `.data` leaves a tensor's version as it is."""
    sums = []
    for weight in weights:
        if isinstance(weight, QuantizedWeight) and not weight.is_exact:
            continue  # Reading it would bring it back into memory.
        rows = len(weight) if weight.ndim > 1 else 1
        bits = weight.detach().reshape(rows, -1).view(torch.uint8)
        if bits.shape[1] % 8 == 0 and bits.storage_offset() % 8 == 0:
            bits = bits.view(torch.int64)
        sums.append(bits.sum(dim=1))
    return torch.cat([each.to(sums[0].device) for each in sums])


def _pack(unpacked: Unpacked, dtype: torch.dtype) -> Weights:
    """Return a copy in a faster format, or else the weights as they are."""
    matrices = unpacked.matrices
    has_kernels = library.accepts(matrices[0])
    if dtype == torch.bfloat16 and has_native_bf16(matrices[0].device):
        has_even_sizes = all(size % 2 == 0 for matrix in matrices for size in matrix.shape)
        if has_kernels and has_even_sizes and matmul.pairs_bf16():
            return PairedPanels(torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0])
        if torch.backends.mkldnn.is_available():
            return Reordered(unpacked)
    if dtype == torch.float32 and has_kernels and all(map(_fits_bf16, matrices)):
        return FloatPanels(unpacked)
    return unpacked


def _fits_bf16(matrix: Tensor) -> bool:
    """Return whether bf16 holds a matrix exactly, as it does one from a bf16 checkpoint."""
    return all(part.bfloat16().to(part).equal(part) for part in matrix.split(1024))
