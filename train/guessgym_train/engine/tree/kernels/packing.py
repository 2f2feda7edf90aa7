"""A second copy of a small model's frozen weights, in the form that a CPU multiplies fastest."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from guessgym_train.engine.tree.kernels.matmul import has_native_bf16, onednn_linear

Matmul = Callable[[Tensor], Tensor]
_MOST_NUMBERS = 2**23  # of one copy, so that only small models are held twice
_LEAST_IN_16_BITS = 2**20  # smaller ones are worth their memory only for long replies
_COPIES = WeakIdKeyDictionary()  # by the first weight


def packed(weights: Sequence[Tensor], dtype: torch.dtype, long_replies: bool) -> Matmul | None:
    """`rows @ cat(weights).T` for rows of `dtype`, if a copy makes that faster."""
    first = weights[0]
    if not first.is_cpu or any(weight.requires_grad for weight in weights):
        return None
    least = _LEAST_IN_16_BITS if dtype == torch.float32 and not long_replies else 0
    if not least <= sum(weight.numel() for weight in weights) <= _MOST_NUMBERS:
        return None
    state = list(map(checksum, weights))
    if first not in _COPIES or _COPIES[first][0] != state:
        _COPIES[first] = state, {}
    by_dtype: dict[torch.dtype, Matmul | None] = _COPIES[first][1]
    if dtype not in by_dtype:
        by_dtype[dtype] = _pack(weights, dtype)
    return by_dtype[dtype]


def checksum(weight: Tensor) -> int:
    """Of every bit, since a write to `.data` leaves a tensor's version as it is."""
    raw = weight.detach().reshape(len(weight) if weight.ndim > 1 else 1, -1).view(torch.uint8)
    whole = raw.shape[1] % 8 == raw.storage_offset() % 8 == 0
    rows = (raw.view(torch.int64) if whole else raw).sum(dim=1)
    return int((rows * torch.arange(1, 2 * len(rows), 2, device=rows.device)).sum())


def _pack(weights: Sequence[Tensor], dtype: torch.dtype) -> Matmul | None:
    stacked = (torch.cat(list(weights)) if len(weights) > 1 else weights[0]).to(dtype)
    native = has_native_bf16(stacked.device) and torch.backends.mkldnn.is_available()
    if dtype == torch.bfloat16 and native:  # the layout that oneDNN else makes each time
        copy = torch.ops.mkldnn._reorder_linear_weight(stacked, 64)
        return lambda rows: onednn_linear(rows, copy)
    fbgemm = torch.ops.quantized
    on_x86 = torch.backends.quantized.engine == "x86" and hasattr(fbgemm, "linear_prepack_fp16")
    if dtype == torch.float32 and on_x86 and _fits_16_bits(stacked):
        # The sums are still float32, and decoding reads half the bytes.
        copy = fbgemm.linear_prepack_fp16(stacked, None)
        return lambda rows: fbgemm.linear_dynamic_fp16(rows, copy)
    return None


def _fits_16_bits(weight: Tensor) -> bool:
    """As those of a 16-bit checkpoint do, but for less than float32's own rounding."""
    parts = weight.split(1024)
    lost = torch.stack([(part - part.half()).norm() for part in parts]).norm()
    return bool(lost <= torch.finfo(torch.float32).eps * weight.norm())
