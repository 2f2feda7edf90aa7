"""Each trained layer's results from sampling, so that the update runs only its backward pass."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from guessgym_train.engine.tree.buffers import NodeBuffers

# Sizes are in token budgets for each of the model's layers. The outputs of the branches are narrow,
# and are always kept. The matmuls' results are wide, though they take only a quarter of the memory
# that autograd would. They get the room that the narrow ones leave.
_WIDE_BUDGETS = 0.75
_NARROW_BUDGETS = 8
_NARROW_SHARE = 0.3  # of the size of the wide ones


class Activations(NamedTuple):
    """What one branch of a fused layer computes, with a row for each node. Any may be missing."""

    inner: Tensor | None = None  # the first matmul's result
    projected: Tensor | None = None  # the second one's, where a norm follows it
    output: Tensor | None = None  # the state after the branch

    def at(self, nodes: slice | Tensor) -> "Activations":
        """Return the rows of some nodes."""
        if isinstance(nodes, slice):
            return Activations(*[None if rows is None else rows[nodes] for rows in self])
        return Activations(
            *[None if rows is None else rows.index_select(0, nodes) for rows in self]
        )


NOTHING = Activations()
_OUTPUT = Activations._fields.index("output")


class RowType(NamedTuple):
    """The size and type of one node's row."""

    width: int
    dtype: torch.dtype


class Layout(NamedTuple):
    """The rows of each of a branch's `Activations` that is to be kept."""

    inner: RowType | None
    projected: RowType | None
    output: RowType | None


class ActivationCache:
    """Room for the activations of sampling, which serves step after step.

    As the nodes grow many, fewer layers keep their wide activations.
    """

    def __init__(self) -> None:
        self._buffers = NodeBuffers()
        self._nodes = 0
        self.readers = weakref.WeakSet["Recall"]()
        self.rewind(0, 0)

    def rewind(self, token_budget: int, layers: int) -> None:
        """Forget what is kept, and make room for the next step."""
        if self.readers:  # A backward pass is still to come, so it keeps the old buffers.
            self._buffers = NodeBuffers()
            self.readers = weakref.WeakSet()
        self.capacity = _NARROW_BUDGETS * token_budget
        self._buffers.capacity = self.capacity
        self._wide_rows = _WIDE_BUDGETS * token_budget * layers
        # Expecting as many nodes as last time, it writes little only to drop it.
        self._expected_nodes = self._nodes
        self._nodes = 0
        self.kept: dict[nn.Module, list[Activations]] = {}  # of each layer's two branches

    def release(self) -> None:
        """Give the memory back after an overflow, since the keys and values then need it."""
        self._buffers = NodeBuffers(self.capacity)
        self.kept = {}

    def slots(
        self, layer: nn.Module, layouts: Sequence[Layout], hidden: Tensor, total: int
    ) -> list[Activations]:
        """Return where each branch writes its activations for `hidden`, the last of all nodes."""
        self._nodes = total
        self.kept[layer] = []
        keeps_wide = self._has_room_for_wide(layer, hidden)
        first_new = total - hidden.shape[0]
        slots = []
        for branch, layout in enumerate(layouts):
            kept: list[Tensor | None] = [None] * len(layout)
            new: list[Tensor | None] = [None] * len(layout)
            for part, row in enumerate(layout):
                key = layer, branch, part
                if row and (keeps_wide or part == _OUTPUT):
                    rows = self._buffers.grown(key, (row.width,), row.dtype, hidden, total)
                    kept[part] = rows
                    new[part] = rows[first_new:]
                else:
                    self._buffers.drop(key)
            self.kept[layer].append(Activations._make(kept))
            slots.append(Activations._make(new))
        return slots

    def _has_room_for_wide(self, layer: nn.Module, hidden: Tensor) -> bool:
        """Tell whether this layer, and all the recorded ones below it, fit with their wide rows."""
        wide_layers = list(self.kept).index(layer) + 1
        layers = wide_layers + _NARROW_SHARE * len(self.kept)
        # Narrower numbers buy no more rows on a GPU, which soon computes them again.
        row_size = hidden.itemsize / torch.float32.itemsize if hidden.is_cpu else 1
        return row_size * layers * max(self._nodes, self._expected_nodes) <= self._wide_rows


class Recall:
    """Looks the cached activations up for the nodes of another tree."""

    def __init__(self, cache: ActivationCache, nodes: list[int], device: torch.device) -> None:
        """`nodes` has, for each node of the other tree, the cache's node with the same prefix."""
        self._kept = dict(cache.kept)
        self._nodes = torch.tensor(nodes, device=device)
        self._latest_layer: nn.Module | None = None
        self._latest_output: Tensor | None = None
        cache.readers.add(self)

    def of_mixer(self, layer: nn.Module) -> Activations:
        """Return what was kept of the layer's first branch."""
        return self._kept[layer][0].at(self._nodes)

    def of_mlp(self, layer: nn.Module, nodes: slice) -> Activations:
        """Return what was kept of the layer's second branch, without its output, for some nodes."""
        return self._kept[layer][1]._replace(output=None).at(self._nodes[nodes])

    def output(self, layer: nn.Module) -> Tensor | None:
        """Return the layer's output, if it was recorded."""
        rows = self._kept[layer][1].output if layer in self._kept else None
        return None if rows is None else rows.index_select(0, self._nodes)

    def next_output(self, layer: nn.Module) -> Tensor | None:
        """Return the layer's `output` in the forward pass, and note it for `layer_that_gave`."""
        output = self.output(layer)
        self._latest_layer = layer
        self._latest_output = None if output is None else output.detach()
        return output

    def layer_that_gave(self, hidden: Tensor) -> nn.Module | None:
        """Return the layer whose recorded output `hidden` is, if it is the latest of them."""
        if self._latest_output is None or self._latest_output.data_ptr() != hidden.data_ptr():
            return None
        return self._latest_layer
