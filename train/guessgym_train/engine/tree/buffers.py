"""Keeping what a layer has computed for the nodes of a tree."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ROWS_ON_THE_HEAP = 1024  # Larger buffers would leave holes there that nothing fills.
_LEAST_GROWTH_IN_ROWS = 256


class NodeBuffers:
    """For each key, such as a layer, a buffer with a row for every node so far."""

    def __init__(self, capacity: int = 0) -> None:
        """Long-lived buffers have a `capacity`, which is the most nodes that they expect."""
        self.capacity = capacity
        self._buffers: dict[object, Tensor] = {}

    def extend(self, key: object, parts: Sequence[Tensor], total: int) -> Tensor:
        """Write `parts`, side by side, as the last of `total` rows, and return all those rows."""
        new = parts[0]
        width = sum(part.shape[-1] for part in parts)
        rows = self.grown(key, (*new.shape[1:-1], width), None, new, total)
        torch.cat(list(parts), dim=-1, out=rows[total - new.shape[0] :])
        return rows

    def grown(
        self, key: object, shape: Sequence[int], dtype: torch.dtype | None, new: Tensor, total: int
    ) -> Tensor:
        """Return `total` rows of `shape`, of which the last are room for as many as `new` has.

        Without a `dtype`, a buffer keeps the type that it has, or else takes that of `new`.
        """
        old = self._buffers.get(key)
        if old is not None and old.shape[0] >= total and dtype in (None, old.dtype):
            return old[:total]
        buffer = self._allocate(total, shape, dtype or new.dtype, new.device)
        if old is not None:
            known = total - new.shape[0]
            buffer[:known] = old[:known]
        self._buffers[key] = buffer
        return buffer[:total]

    def drop(self, key: object) -> None:
        """Free the key's buffer, if it has one."""
        self._buffers.pop(key, None)

    def _allocate(
        self, total: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Return a buffer for `total` rows, with room to grow."""
        on_cpu = device.type == "cpu"
        # A CPU's pages cost nothing until they are written, so it can afford to double.
        spare = total if on_cpu else max(total // 8, _LEAST_GROWTH_IN_ROWS)
        rows = total + spare
        if total <= self.capacity:
            rows = min(rows, self.capacity)
        if on_cpu and (self.capacity or rows > _MOST_ROWS_ON_THE_HEAP):
            return _mapped((rows, *shape), dtype)
        return torch.empty(rows, *shape, dtype=dtype, device=device)


def _mapped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor outside the heap, whose pages go back to the system when it is freed."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)
