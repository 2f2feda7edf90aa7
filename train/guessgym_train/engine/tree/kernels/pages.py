"""Giving memory back to the system, which a freed tensor on the heap does not do."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

_MADV_PAGEOUT = 21  # of Linux


def int8_matrix(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return an empty matrix whose memory leaves the process when it is freed."""
    if device.type != "cpu":
        return torch.empty(rows, columns, dtype=torch.int8, device=device)
    pages = mmap.mmap(-1, rows * columns, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.int8).view(rows, columns)


def page_out(weight: Tensor) -> None:
    """Tell Linux that a weight will not be read soon. If it is mapped from a file, it leaves RAM.

    Its numbers stay as they are. Other systems drop such pages when they need the room.
    """
    if sys.platform == "linux" and weight.is_cpu:
        start = weight.data_ptr() - weight.data_ptr() % mmap.PAGESIZE
        length = weight.data_ptr() + weight.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)
