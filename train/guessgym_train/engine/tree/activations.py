"""Each trained layer's results from sampling, so that the update runs only its backward pass."""

from collections.abc import Sequence

from torch import Tensor

from guessgym_train.engine.tree.buffers import NodeBuffers

# In token budgets. A node's projections take a third of the memory that autograd would, and its
# outputs a tenth of that.
_PROJECTED_BUDGETS, _OUTPUT_BUDGETS = 3, 8


class ActivationCache:
    """Its buffers serve step after step."""

    def __init__(self) -> None:
        self._output_buffers, self._projected_buffers = NodeBuffers(), NodeBuffers()
        self.rewind(0)

    def rewind(self, token_budget: int) -> None:
        self.capacity = self._output_buffers.capacity = _OUTPUT_BUDGETS * token_budget
        self._projected_buffers.capacity = _PROJECTED_BUDGETS * token_budget
        self.outputs: dict[object, Tensor] = {}
        self.projected: dict[object, tuple[Tensor, list[int]]] = {}

    def record(
        self, layer: object, output: Tensor, projected: Sequence[Tensor], total: int
    ) -> None:
        """For the last nodes of `total`."""
        self.outputs[layer] = self._output_buffers.extend(layer, [output], total)
        if projected and total <= self._projected_buffers.capacity:
            kept = self._projected_buffers.extend(layer, projected, total)
            self.projected[layer] = kept, [part.shape[1] for part in projected]


class Recall:
    """Looks the cache up for the nodes of another tree, until it is rewound."""

    def __init__(self, cache: ActivationCache, outputs: object, nodes: Tensor) -> None:
        self._cache, self._outputs, self._nodes, self._last = (
            cache,
            outputs,
            nodes,
            int(nodes.max()),
        )

    def output(self, layer: object) -> Tensor | None:
        return self._rows(self._cache.outputs.get(layer))

    def projected(self, layer: object) -> Sequence[Tensor]:
        kept, widths = self._cache.projected.get(layer, (None, []))
        return () if (rows := self._rows(kept)) is None else rows.split(widths, dim=1)

    def _rows(self, kept: Tensor | None) -> Tensor | None:
        if kept is None or len(kept) <= self._last or self._cache.outputs is not self._outputs:
            return None
        return kept.index_select(0, self._nodes)
