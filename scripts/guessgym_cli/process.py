"""Tune the process. This cannot be undone, so a command does it, and a program's call never."""

import ctypes
import gc
import os
import platform

# These are parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_COLLECTIONS_PER_FULL_ONE = 100


def tune_process() -> None:
    """Collect garbage less often, limit oneDNN's caches, and have malloc keep freed memory."""
    # A full collection walks all objects, and importing PyTorch and transformers would cause ten.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_PER_FULL_ONE)
    # oneDNN keeps a kernel for each shape, some 500 MB in all, and few prefix trees share a shape.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each large tensor is mapped afresh and pays for its page faults.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
