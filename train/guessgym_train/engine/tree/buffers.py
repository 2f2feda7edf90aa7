"""Keeping what a layer has computed for the nodes of a tree."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ON_THE_HEAP = 1024  # rows; larger buffers would leave holes there that nothing fills
_LEAST_GROWTH = 256  # rows


class NodeBuffers:
    """For each key, such as a layer, a row for every node so far."""

    def __init__(self, capacity: int = 0) -> None:
        """Long-lived ones have a `capacity`: the most nodes expected."""
        self.capacity = capacity
        self._buffers: dict[object, Tensor] = {}

    def extend(self, key: object, parts: Sequence[Tensor], total: int) -> Tensor:
        """All `total` rows, of which the last are now `parts`, side by side."""
        new = parts[0]
        shape = *new.shape[1:-1], sum(part.shape[-1] for part in parts)
        rows = self.grown(key, shape, None, new, total)
        torch.cat(list(parts), dim=-1, out=rows[total - new.shape[0] :])
        return rows

    def grown(
        self, key: object, shape: Sequence[int], dtype: torch.dtype | None, new: Tensor, total: int
    ) -> Tensor:
        """All `total` rows, with room at their end for as many as `new` has."""
        buffer, known = self._buffers.get(key), total - new.shape[0]
        if buffer is None or buffer.shape[0] < total or dtype not in (None, buffer.dtype):
            grown = self._room_for(total, shape, dtype or new.dtype, new.device)
            if buffer is not None:
                grown[:known] = buffer[:known]
            buffer = self._buffers[key] = grown
        return buffer[:total]

    def drop(self, key: object) -> None:
        self._buffers.pop(key, None)

    def _room_for(
        self, total: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        on_cpu = device.type == "cpu"  # whose pages cost nothing until they are written
        rows = 2 * total if on_cpu else total + max(total // 8, _LEAST_GROWTH)
        if total <= self.capacity:
            rows = min(rows, self.capacity)
        if on_cpu and (self.capacity or rows > _MOST_ON_THE_HEAP):
            return _mapped((rows, *shape), dtype)
        return torch.empty(rows, *shape, dtype=dtype, device=device)


def _mapped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Outside the heap, pages go back to the system when they are freed."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)
