"""One layer of Llama's design, with its backward pass written out.

The backward pass needs only the layer's input and six matrix products, a third of what autograd
would keep. Those can come from sampling, so that the update has no forward pass of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.grpo.tree.attention import tree_attention, window_of
from guessgym_train.grpo.tree.plan import AttentionPlan
from guessgym_train.grpo.tree.projection import Gradients, Projection


class Projections(NamedTuple):
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    gate: Projection
    up: Projection
    down: Projection


@dataclass
class LlamaPass:
    """One pass of one layer. Its matrices have a row for each node."""

    layer: Any
    project: Projections
    plan: AttentionPlan
    rotation: tuple[Tensor, Tensor]  # cosine and sine
    dtype: torch.dtype  # of the matrix products

    def weights(self) -> list[Tensor]:
        norms = [self.layer.input_layernorm, self.layer.post_attention_layernorm]
        projected = [weight for projection in self.project for weight in projection.weights()]
        return projected + [norm.weight for norm in norms + self._head_norms()]

    def products(self, hidden: Tensor) -> tuple[Tensor, ...]:
        project, layer = self.project, self.layer
        normed = _normed(layer.input_layernorm, hidden).to(self.dtype)
        heads = [each.forward(normed) for each in (project.query, project.key, project.value)]
        attended = project.output.forward(self._attend(*heads))
        normed = _normed(layer.post_attention_layernorm, hidden + attended).to(self.dtype)
        return *heads, attended, project.gate.forward(normed), project.up.forward(normed)

    def output(self, hidden: Tensor, products: tuple[Tensor, ...]) -> Tensor:
        *_, attended, gate, up = products
        return (hidden + attended).add_(self.project.down.forward(functional.silu(gate).mul_(up)))

    def backward(
        self, hidden: Tensor, products: tuple[Tensor, ...], gradient: Tensor, found: Gradients
    ) -> Tensor:
        """Puts the weights' gradients in `found`, and returns that of `hidden`."""
        *heads, attended, gate, up = products
        gradient = gradient + self._feed_forward_back(hidden + attended, gate, up, gradient, found)
        return gradient.add_(self._attention_back(hidden, heads, gradient, found))

    def _feed_forward_back(
        self, hidden: Tensor, gate: Tensor, up: Tensor, gradient: Tensor, found: Gradients
    ) -> Tensor:
        project, norm = self.project, _Norm(self.layer.post_attention_layernorm, hidden)
        normed, opened = norm.output.to(self.dtype), functional.silu(gate)
        for_inner = project.down.backward(opened * up, gradient.to(self.dtype), found)
        for_normed = project.up.backward(normed, opened.mul_(for_inner), found)
        for_gate = torch.ops.aten.silu_backward(for_inner.mul_(up), gate)
        return norm.backward(project.gate.backward(normed, for_gate, found, for_normed), found)

    def _attention_back(
        self, hidden: Tensor, heads: list[Tensor], gradient: Tensor, found: Gradients
    ) -> Tensor:
        project, norm = self.project, _Norm(self.layer.input_layernorm, hidden)
        heads = [head.detach().requires_grad_() for head in heads]
        with torch.enable_grad():
            mixed = self._attend(*heads)
        for_mixed = project.output.backward(mixed, gradient.to(self.dtype), found)
        scales = [each.weight for each in self._head_norms() if each.weight.requires_grad]
        for_heads = torch.autograd.grad(mixed, heads + scales, for_mixed)
        found.update(zip(scales, for_heads[len(heads) :], strict=True))
        normed = norm.output.to(self.dtype)
        total = project.query.backward(normed, for_heads[0], found)
        total = project.key.backward(normed, for_heads[1], found, total)
        return norm.backward(project.value.backward(normed, for_heads[2], found, total), found)

    def _attend(self, *flat: Tensor) -> Tensor:
        module = self.layer.self_attn
        query, key, value = (rows.view(1, len(rows), -1, module.head_dim) for rows in flat)
        if norms := self._head_norms():
            query, key = _normed(norms[0], query), _normed(norms[1], key)
        query, key = self._rotated(query), self._rotated(key)
        query, key, value = (each.to(self.dtype).transpose(1, 2) for each in (query, key, value))
        options = {"scaling": module.scaling, "sliding_window": window_of(module)}
        mixed, _ = tree_attention(module, query, key, value, None, self.plan, **options)
        return mixed.reshape(len(flat[0]), -1)

    def _rotated(self, heads: Tensor) -> Tensor:
        cosine, sine = self.rotation
        return torch.addcmul(heads * cosine, heads.roll(heads.shape[-1] // 2, -1), sine)

    def _head_norms(self) -> list[Any]:
        """Qwen3 has them."""
        parts = self.layer.self_attn._modules
        return [parts[name] for name in ("q_norm", "k_norm") if name in parts]


def rotation(cosine: Tensor, sine: Tensor) -> tuple[Tensor, Tensor]:
    """Shaped for all heads, and signed so that swapping a head's halves is all that is left."""
    first, second = sine.chunk(2, dim=-1)
    return cosine[:, :, None], torch.cat([-first, second], dim=-1)[:, :, None]


def _normed(norm: Any, rows: Tensor) -> Tensor:
    weight = norm.weight.to(rows.dtype)
    return functional.rms_norm(rows, weight.shape, weight, norm.variance_epsilon)


class _Norm:
    """RMS normalisation that can be taken back."""

    def __init__(self, norm: Any, rows: Tensor) -> None:
        self._weight, self._dtype, rows = norm.weight, rows.dtype, rows.float()
        mean_square = torch.linalg.vector_norm(rows, dim=1, keepdim=True) ** 2 / rows.shape[1]
        self._scale = (mean_square + norm.variance_epsilon).rsqrt()
        self._unit = rows * self._scale
        self.output = self._unit * self._weight

    def backward(self, gradient: Tensor, found: Gradients) -> Tensor:
        unit = self._unit
        if self._weight.requires_grad:
            found[self._weight] = (gradient * unit).sum(dim=0)
        gradient = gradient.float().mul_(self._weight)
        along = torch.linalg.vecdot(gradient, unit)[:, None] / unit.shape[1]
        return gradient.addcmul_(unit, along, value=-1).mul_(self._scale).to(self._dtype)
