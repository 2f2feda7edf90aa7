"""Multiplying rows by weights in the way that is fastest on the processor."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

# For so few rows, as in decoding, a CPU is up to twice as fast with the weight first.
_FEW_ROWS = {torch.float32: range(2, 65), torch.bfloat16: range(4, 129)}
_PROCESSOR = ""
with suppress(OSError):
    _PROCESSOR = Path("/proc/cpuinfo").read_text()
if "GenuineIntel" in _PROCESSOR:
    _FEW_ROWS[torch.float32] = range(4, 57)
# On AMD's, oneDNN is up to twice as fast as MKL with a weight as large as an output head.
_PREFERS_ONEDNN = "AuthenticAMD" in _PROCESSOR and torch.backends.mkldnn.is_available()
_LARGE = 2**23


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def matmul(rows: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`rows @ cat(weights).T`, in the dtype of `rows`."""
    weights = [weight.to(rows.dtype) for weight in weights]
    large = rows.is_cpu and rows.dtype == torch.float32 and weights[0].numel() >= _LARGE
    if _PREFERS_ONEDNN and large and len(weights) == 1 and len(rows):
        return onednn_linear(rows, weights[0])
    if rows.is_cpu and len(rows) in _FEW_ROWS.get(rows.dtype, ()):
        return torch.cat([(weight @ rows.T).T for weight in weights], dim=1).contiguous()
    if len(weights) == 1:
        return functional.linear(rows, weights[0])
    widths = [len(weight) for weight in weights]
    output = rows.new_empty(len(rows), sum(widths))
    for weight, part in zip(weights, output.split(widths, dim=1), strict=True):
        torch.mm(rows, weight.T, out=part)
    return output


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return output
