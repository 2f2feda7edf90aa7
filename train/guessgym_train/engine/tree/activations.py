"""Each trained layer's results from sampling, so that the update runs only its backward pass."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers
from guessgym_train.engine.tree.llama import MIDDLE, OUTPUT

# In token budgets for each of the model's layers. The wide parts, the heads and the gate's input,
# take a quarter of the memory that autograd would. They get the room that the other two leave.
_WIDE_BUDGETS, _NARROW_BUDGETS = 0.75, 8
_NARROW_SHARE = 0.3  # of the wide parts' size


class ActivationCache:
    """Its buffers serve step after step. As nodes grow many, fewer layers keep their wide parts."""

    def __init__(self) -> None:
        self._buffers, self._total = NodeBuffers(), 0
        self.readers = weakref.WeakSet["Recall"]()
        self.rewind(0, 0)

    def rewind(self, token_budget: int, layers: int) -> None:
        if self.readers:  # a backward pass is still to come
            self._buffers, self.readers = NodeBuffers(), weakref.WeakSet()
        self.capacity = self._buffers.capacity = _NARROW_BUDGETS * token_budget
        self._wide_rows = _WIDE_BUDGETS * token_budget * layers
        self._expected, self._total = self._total, 0  # so that little is written only to be dropped
        self.kept: dict[object, list[Tensor | None]] = {}

    def release(self) -> None:
        """When it has overflowed, as the keys and values then need the memory."""
        self._buffers, self.kept = NodeBuffers(self.capacity), {}

    def slots(
        self,
        layer: object,
        likes: Sequence[tuple[int, torch.dtype] | None],
        new: Tensor,
        total: int,
    ) -> list[Tensor | None]:
        """Where to write each of `PARTS`, by its width and type, for the last of `total` nodes."""
        kept, self._total = self.kept.setdefault(layer, []), total
        wide_layers = list(self.kept).index(layer) + 1 + _NARROW_SHARE * len(self.kept)
        size = new.itemsize / 4 if new.is_cpu else 1  # a GPU soon computes them again
        roomy = size * wide_layers * max(total, self._expected) <= self._wide_rows
        kept[:] = [None] * len(likes)
        for part, like in enumerate(likes):
            if like and (roomy or part in (MIDDLE, OUTPUT)):
                kept[part] = self._buffers.grown((layer, part), like[:1], like[1], new, total)
            else:
                self._buffers.drop((layer, part))
        return [None if rows is None else rows[total - new.shape[0] :] for rows in kept]


class Recall:
    """Looks the cache up for the nodes of another tree."""

    def __init__(self, cache: ActivationCache, nodes: list[int], device: torch.device) -> None:
        self._kept = {layer: list(parts) for layer, parts in cache.kept.items()}
        self._nodes = torch.tensor(nodes, device=device)
        self._latest: tuple[object, Tensor] | None = None
        cache.readers.add(self)

    def part(self, layer: object, part: int, nodes: slice = slice(None)) -> Tensor | None:
        rows = self._kept[layer][part] if layer in self._kept else None
        return None if rows is None else rows.index_select(0, self._nodes[nodes])

    def output(self, layer: object, hidden: Tensor) -> tuple[Tensor | None, object]:
        """With the layer whose output `hidden` is, if that can be looked up again too."""
        before, output = self._latest, self.part(layer, OUTPUT)
        self._latest = None if output is None else (layer, output.detach())
        return output, before and before[1].data_ptr() == hidden.data_ptr() and before[0]
