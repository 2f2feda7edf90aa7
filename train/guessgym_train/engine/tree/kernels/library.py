"""Finding the C kernels that were built for this processor, and calling them on torch's threads."""

import ctypes
import struct
import warnings
from array import array
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_INTERFACE_VERSION = 3  # as in c/kernels.c; raise both when a kernel's arguments change
_BUILDS = {"AVX512": ("avx512", "avx2", "baseline"), "AVX2": ("avx2", "baseline")}
_ABSENT = (0,) * 5


class Library:
    def __init__(self, path: str) -> None:
        self._kernels = ctypes.CDLL(path)
        self.version = self._constant("interface_version")
        # Of torch's stable interface. A pool of our own would fight with torch's for the cores.
        self._parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    @cached_property
    def lanes(self) -> int:
        return self._constant("vector_lanes")

    @cached_property
    def has_pairs(self) -> bool:
        """Whether it multiplies bf16 numbers as they are, two at a time."""
        return bool(self._constant("has_pairs"))

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._kernels, name).value

    def run(self, kernel: str, *arguments: Tensor | float | None) -> None:
        """In the order of the kernel's fields. Tensors are matrices whose rows lie together."""
        threads = torch.get_num_threads()
        fields = [0, threads]
        for each in arguments:
            if type(each) is int:
                fields.append(each)
            elif type(each) is float:
                fields += struct.unpack("q", struct.pack("d", each))
            else:
                fields += _ABSENT if each is None else _matrix(each)
        packed = array("q", fields)
        self._parallel_for(0, threads, 1, getattr(self._kernels, kernel), packed.buffer_info()[0])


def _matrix(tensor: Any) -> tuple[int, ...]:
    (rows, columns), (stride, step), dtype = tensor.shape, tensor.stride(), tensor.dtype
    assert (step == 1 or columns == 1 or not rows) and dtype is not torch.float16
    return tensor.data_ptr(), rows, columns, stride * dtype.itemsize, dtype is torch.bfloat16


def builds() -> dict[str, Library]:
    """Those that this processor can run, the fastest first."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ("baseline",))
    if "avx512" in names and torch.cpu._is_avx512_bf16_supported():
        names = ("avx512_bf16", *names)
    specs = {name: find_spec(f"{__package__}._{name}") for name in names}
    found = {name: Library(spec.origin) for name, spec in specs.items() if spec and spec.origin}
    return {name: each for name, each in found.items() if each.version == _INTERFACE_VERSION}


@cache
def load() -> Library | None:
    if not (found := builds()):
        warnings.warn(
            "guessgym's CPU kernels are not built, so plain PyTorch does their work, more slowly. "
            "To build them, install guessgym again where there is GCC or Clang.",
            stacklevel=2,
        )
    return next(iter(found.values()), None)


def loaded() -> Library:
    library = load()
    assert library
    return library
