"""Finding the C kernels that were built for this processor, and calling them on torch's threads."""

import ctypes
import struct
import warnings
from array import array
from functools import cache, cached_property
from importlib.util import find_spec

import torch
from torch import Tensor

# A name in c/kernels.c. Raise its number in both when a kernel's arguments change.
_INTERFACE = "interface_4"
_ABSENT_MATRIX = (0, 0, 0, 0, 0)


class Library:
    """One build of the C kernels."""

    def __init__(self, path: str) -> None:
        self._kernels = ctypes.CDLL(path)
        self.is_current = hasattr(self._kernels, _INTERFACE)
        # This is of torch's stable interface. A pool of our own would fight torch's for the cores.
        self._parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for
        self._parallel_for.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2

    @cached_property
    def lanes(self) -> int:
        """How many float32 numbers a vector holds."""
        return self._constant("vector_lanes")

    @cached_property
    def has_pairs(self) -> bool:
        """Whether it multiplies bf16 numbers as they are, two at a time."""
        return bool(self._constant("has_pairs"))

    @cached_property
    def has_vnni(self) -> bool:
        """Whether it multiplies int8 numbers with x86's instruction for that."""
        feature = "avx512_vnni" if self.lanes == 16 else "avx_vnni"
        return bool(self._constant("knows_vnni") and torch.cpu.get_capabilities().get(feature))

    def attention_scratch_bytes(self, keys: int, depth: int) -> int:
        """Return the memory that a thread needs for so many keys, on paths of up to `depth`."""
        function = self._kernels.attention_scratch_bytes
        function.restype = ctypes.c_int64
        return int(function(ctypes.c_int64(keys), ctypes.c_int64(depth)))

    def run(self, kernel: str, *arguments: Tensor | float | None) -> None:
        """Call a kernel with its fields in order, as `KERNEL` in c/calling.h lays them out.

        A tensor is a matrix whose rows lie together, and None is an absent one.
        """
        threads = torch.get_num_threads()
        tasks_taken = 0
        fields = [tasks_taken, threads]
        for argument in arguments:
            if argument is None:
                fields += _ABSENT_MATRIX
            elif isinstance(argument, int):
                fields.append(argument)
            elif isinstance(argument, float):
                fields += struct.unpack("q", struct.pack("d", argument))
            else:
                fields += _matrix_fields(argument)
        packed = array("q", fields)
        address, _ = packed.buffer_info()
        self._parallel_for(0, threads, 1, getattr(self._kernels, kernel), address)

    def _constant(self, name: str) -> int:
        return ctypes.c_int64.in_dll(self._kernels, name).value


def _matrix_fields(tensor: Tensor) -> tuple[int, ...]:
    rows, columns = tensor.shape
    row_stride, column_stride = tensor.stride()
    dtype = tensor.dtype
    assert column_stride == 1 or columns == 1 or rows == 0
    assert dtype is not torch.float16
    return tensor.data_ptr(), rows, columns, row_stride * dtype.itemsize, dtype is torch.bfloat16


def builds() -> dict[str, Library]:
    """Return the builds of the present source that this processor can run, the fastest first."""
    found = {}
    for name in _runnable_builds():
        spec = find_spec(f"{__package__}._{name}")
        if spec and spec.origin:
            library = Library(spec.origin)
            if library.is_current:
                found[name] = library
    return found


def _runnable_builds() -> list[str]:
    capability = torch.backends.cpu.get_cpu_capability()
    names = []
    if capability == "AVX512":
        if torch.cpu._is_avx512_bf16_supported():
            names.append("avx512_bf16")
        names.append("avx512")
    if capability in ("AVX512", "AVX2"):
        names.append("avx2")
    return [*names, "baseline"]


@cache
def load() -> Library | None:
    """Return the fastest build, or warn that there is none."""
    found = builds()
    if not found:
        warnings.warn(
            "guessgym's CPU kernels are not built, or were built for another version, so plain "
            "PyTorch does their work, more slowly. To build them, install guessgym again where "
            "there is GCC or Clang.",
            stacklevel=2,
        )
    return next(iter(found.values()), None)


def loaded() -> Library:
    """Return the fastest build, where one is known to exist."""
    library = load()
    assert library
    return library


def accepts(tensor: Tensor) -> bool:
    """Return whether there are C kernels for a tensor's device and type."""
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) and load() is not None
