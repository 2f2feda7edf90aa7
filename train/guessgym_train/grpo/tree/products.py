"""Multiplying rows by weights in the way that is fastest on the processor."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

# For so few rows, as in decoding, a CPU is up to twice as fast with the weight first.
_FEW_ROWS = {torch.float32: range(2, 65), torch.bfloat16: range(4, 129)}
with suppress(OSError):
    if "GenuineIntel" in Path("/proc/cpuinfo").read_text():
        _FEW_ROWS[torch.float32] = range(4, 57)
_MOST_PACKED = 2**23  # numbers of one copy, so that only small models are held twice
_PACKED = WeakIdKeyDictionary()  # by the first weight


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def keep_few_kernels() -> None:
    """oneDNN keeps a kernel for each shape, some 500 MB in all, and few trees have the same one."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def product(rows: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`rows @ cat(weights).T`, in the dtype of `rows`."""
    weights = [weight.to(rows.dtype) for weight in weights]
    if rows.is_cpu and len(rows) in _FEW_ROWS.get(rows.dtype, ()):
        return torch.cat([(weight @ rows.T).T for weight in weights], dim=1).contiguous()
    if len(weights) == 1:
        return functional.linear(rows, weights[0])
    widths = [len(weight) for weight in weights]
    output = rows.new_empty(len(rows), sum(widths))
    for weight, part in zip(weights, output.split(widths, dim=1), strict=True):
        torch.mm(rows, weight.T, out=part)
    return output


def packed(weights: Sequence[Tensor], dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """`product` for constant weights, on a copy in the layout that oneDNN else makes each time."""
    first = weights[0]
    suits = first.is_cpu and dtype == torch.bfloat16 and has_native_bf16(first.device)
    if not suits or not torch.backends.mkldnn.is_available():
        return None
    if sum(weight.numel() for weight in weights) > _MOST_PACKED:
        return None
    state = [(weight.data_ptr(), weight._version) for weight in weights]
    if first not in _PACKED or _PACKED[first][0] != state:
        stacked = torch.cat(list(weights)).to(dtype)
        _PACKED[first] = state, torch.ops.mkldnn._reorder_linear_weight(stacked, 64)
    copy = _PACKED[first][1]
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, copy, None, "none", [], "")
