"""Keeping what a layer has computed for the nodes of a tree."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ON_THE_HEAP = 4096  # rows; larger buffers would leave holes there that nothing fills


class NodeBuffers:
    """For each layer a row for every node so far, in buffers that grow by doubling."""

    def __init__(self, capacity: int = 0) -> None:
        """Long-lived ones have a `capacity`: the most nodes expected."""
        self.capacity = capacity
        self._buffers: dict[object, Tensor] = {}

    def extend(self, layer: object, parts: Sequence[Tensor], total: int) -> Tensor:
        """All `total` rows, of which the last are now `parts`, side by side."""
        new, buffer = parts[0], self._buffers.get(layer)
        known = total - len(new)
        if buffer is None or len(buffer) < total:
            rows = min(2 * total, self.capacity) if total <= self.capacity else 2 * total
            shape = rows, *new.shape[1:-1], sum(part.shape[-1] for part in parts)
            mapped = new.is_cpu and (self.capacity or rows > _MOST_ON_THE_HEAP)
            grown = _mapped(shape, new.dtype) if mapped else new.new_empty(shape)
            if buffer is not None:
                grown[:known] = buffer[:known]
            buffer = self._buffers[layer] = grown
        torch.cat(list(parts), dim=-1, out=buffer[known:total])
        return buffer[:total]


def _mapped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Outside the heap, pages cost nothing until they are written, and go back when freed."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)
