"""One layer of Llama's design, with its backward pass written out.

The backward pass needs only the layer's input and the results of three matmuls, a third of what
autograd would keep. Those can come from sampling, so that the update has no forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.projection import Gradients, Projection, add_to

# The heads, the state between attention and gate, the gate's input, and the layer's output.
PARTS = range(4)
HEADS, MIDDLE, INNER, OUTPUT = PARTS
Known = Callable[[int, slice], Tensor | None]  # some rows of a part, if it was kept
_ALL = slice(None)
_ROWS_AT_ONCE = 640  # of the gate's backward pass on a CPU, so that they stay in its cache


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float


class Parts(NamedTuple):
    """What a layer computes with, until its weights change."""

    heads: Projection  # query, key and value
    output: Projection
    inner: Projection  # gate and up
    down: Projection
    before_attention: Norm
    before_gate: Norm
    head_norms: list[Norm]  # Qwen3 has them, for queries and for keys
    scale: float
    window: int | None
    dtype: torch.dtype  # of the matmuls

    def weights(self) -> list[Tensor]:
        norms = self.before_attention, self.before_gate, *self.head_norms
        return [w for each in self[:4] for w in each.weights()] + [norm.weight for norm in norms]


@dataclass
class LlamaPass:
    """One pass of one layer. Its matrices have a row for each node."""

    layer: Any
    parts: Parts
    plan: AttentionPlan
    rotation: tuple[Tensor, Tensor]  # cosine and sine
    kernels: ModuleType

    def forward(self, hidden: Tensor, into: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """Each of `PARTS`, written to its place in `into` if it has one."""
        heads = self._heads(hidden, into[HEADS])
        middle = self._middle(hidden, heads, into[MIDDLE])
        inner = self._inner(middle, into[INNER])
        output = self.parts.down.forward(self.kernels.gate(inner), middle, into[OUTPUT])
        return heads, middle, inner, output

    def backward(self, hidden: Tensor, known: Known, gradient: Tensor, found: Gradients) -> Tensor:
        """Puts the weights' gradients in `found`, and returns that of `hidden`."""
        parts, count = self.parts, len(hidden)
        if (heads := known(HEADS, _ALL)) is None:
            heads = self._heads(hidden)
        if (middle := known(MIDDLE, _ALL)) is None:
            middle = self._middle(hidden, heads)
        size = -(-count // -(-count // _ROWS_AT_ONCE)) if hidden.is_cpu else count
        spans = (slice(start, start + size) for start in range(0, count, size))
        gradient = torch.cat(
            [self._gate_back(middle[s], known(INNER, s), gradient[s], found) for s in spans]
        )
        for_mixed, finish = parts.output.backward(gradient, found)
        mixed, for_heads = self._attention_back(heads, for_mixed, found)
        finish(mixed)
        for_normed, finish = parts.heads.backward(for_heads, found)
        normed, gradient = self._norm_back(
            parts.before_attention, hidden, for_normed, gradient, found
        )
        finish(normed)
        return gradient

    def _heads(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        normed = self.kernels.norm(hidden, *self.parts.before_attention, self.parts.dtype)
        return self.parts.heads.forward(normed, out=out)

    def _middle(self, hidden: Tensor, heads: Tensor, out: Tensor | None = None) -> Tensor:
        parts = self.parts
        mixed = self.kernels.attend(*self._turned(heads), self.plan, parts.scale, parts.window)
        return parts.output.forward(mixed, hidden, out)

    def _inner(self, middle: Tensor, out: Tensor | None = None) -> Tensor:
        normed = self.kernels.norm(middle, *self.parts.before_gate, self.parts.dtype)
        return self.parts.inner.forward(normed, out=out)

    def _gate_back(
        self, middle: Tensor, inner: Tensor | None, gradient: Tensor, found: Gradients
    ) -> Tensor:
        parts, inner = self.parts, self._inner(middle) if inner is None else inner
        for_gated, finish = parts.down.backward(gradient, found)
        gated, for_inner = self.kernels.gate_back(inner, for_gated)
        finish(gated)
        for_normed, finish = parts.inner.backward(for_inner, found)
        normed, gradient = self._norm_back(parts.before_gate, middle, for_normed, gradient, found)
        finish(normed)
        return gradient

    def _turned(self, heads: Tensor) -> tuple[Tensor, Tensor]:
        """The queries, and the keys and values of all nodes."""
        (queries, keys, _), (count, width) = self.parts.heads.widths, self.rotation[0].shape
        unturned = heads[:, : queries + keys]
        if norms := self.parts.head_norms:
            each = zip(unturned.split([queries, keys], dim=1), norms, strict=True)
            normed = (self.kernels.norm(h.reshape(-1, width), *n, heads.dtype) for h, n in each)
            unturned = torch.cat([part.view(count, -1) for part in normed], dim=1)
        turned = self.kernels.rotate(unturned, *self.rotation, 1)
        new = turned[:, queries:], heads[:, queries + keys :]
        pairs = self.plan.pairs(self.layer, *(part.view(count, -1, width) for part in new))
        return turned[:, :queries], pairs

    def _attention_back(
        self, heads: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        parts, (count, width) = self.parts, self.rotation[0].shape
        mixed, for_queries, for_pairs = self.kernels.attend_back(
            *self._turned(heads), self.plan, parts.scale, parts.window, gradient
        )
        for_keys, for_values = (part.reshape(count, -1) for part in for_pairs.chunk(2, dim=2))
        results = [self.kernels.rotate(g, *self.rotation, -1) for g in (for_queries, for_keys)]
        for number, norm in enumerate(parts.head_norms):
            rows = heads.split(parts.heads.widths, dim=1)[number].reshape(-1, width)
            _, for_rows = self._norm_back(norm, rows, results[number].view(-1, width), None, found)
            results[number] = for_rows.view(count, -1)
        return mixed, torch.cat([*results, for_values], dim=1)

    def _norm_back(
        self, norm: Norm, rows: Tensor, gradient: Tensor, onto: Tensor | None, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        if norm.weight.requires_grad:
            unit = self.kernels.norm(
                rows, torch.ones_like(norm.weight), norm.epsilon, torch.float32
            )
            add_to(found, norm.weight, (gradient * unit).sum(dim=0))
        normed, for_rows = self.kernels.norm_back(rows, *norm, gradient, onto)
        return normed, for_rows
