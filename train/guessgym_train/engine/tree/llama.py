"""One layer of Llama's design, with its backward pass written out.

The backward pass needs only the layer's input and the results of three matmuls, a third of what
autograd would keep. Those can come from sampling, so that the update has no forward pass.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from guessgym_train.engine.tree.attention import tree_attention, window_of
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.projection import Gradients, Projection


class Projections(NamedTuple):
    heads: Projection  # query, key and value
    output: Projection
    inner: Projection  # gate and up
    down: Projection


@dataclass
class LlamaPass:
    """One pass of one layer. Its matrices have a row for each node."""

    layer: Any
    project: Projections
    plan: AttentionPlan
    rotation: tuple[Tensor, Tensor]  # cosine and sine
    dtype: torch.dtype  # of the matmuls

    def weights(self) -> list[Tensor]:
        norms = [self.layer.input_layernorm, self.layer.post_attention_layernorm]
        matrices = [weight for projection in self.project for weight in projection.weights()]
        return matrices + [norm.weight for norm in norms + self._head_norms()]

    def projected(self, hidden: Tensor) -> tuple[Tensor, ...]:
        project, layer = self.project, self.layer
        heads = project.heads.forward(_normed(layer.input_layernorm, hidden).to(self.dtype))
        attended = project.output.forward(self._attend(heads))
        normed = _normed(layer.post_attention_layernorm, hidden + attended).to(self.dtype)
        return heads, attended, project.inner.forward(normed)

    def output(self, hidden: Tensor, projected: tuple[Tensor, ...]) -> Tensor:
        _, attended, inner = projected
        gate, up = inner.chunk(2, dim=1)
        return (hidden + attended).add_(self.project.down.forward(functional.silu(gate).mul_(up)))

    def backward(
        self, hidden: Tensor, projected: tuple[Tensor, ...], gradient: Tensor, found: Gradients
    ) -> Tensor:
        """Puts the weights' gradients in `found`, and returns that of `hidden`."""
        heads, attended, inner = projected
        gradient = gradient + self._feed_forward_back(hidden + attended, inner, gradient, found)
        return gradient.add_(self._attention_back(hidden, heads, gradient, found))

    def _feed_forward_back(
        self, hidden: Tensor, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> Tensor:
        project, norm = self.project, _Norm(self.layer.post_attention_layernorm, hidden)
        gate, up = inner.chunk(2, dim=1)
        normed, opened = norm.output.to(self.dtype), functional.silu(gate)
        for_inner = project.down.backward(opened * up, [gradient.to(self.dtype)], found)
        for_up = opened.mul_(for_inner)
        for_gate = torch.ops.aten.silu_backward(for_inner.mul_(up), gate)
        return norm.backward(project.inner.backward(normed, [for_gate, for_up], found), found)

    def _attention_back(
        self, hidden: Tensor, heads: Tensor, gradient: Tensor, found: Gradients
    ) -> Tensor:
        project, norm = self.project, _Norm(self.layer.input_layernorm, hidden)
        heads = heads.detach().requires_grad_()
        with torch.enable_grad():
            mixed = self._attend(heads)
        for_mixed = project.output.backward(mixed, [gradient.to(self.dtype)], found)
        scales = [each.weight for each in self._head_norms() if each.weight.requires_grad]
        for_heads, *for_scales = torch.autograd.grad(mixed, [heads, *scales], for_mixed)
        found.update(zip(scales, for_scales, strict=True))
        parts = for_heads.split(project.heads.widths, dim=1)
        return norm.backward(
            project.heads.backward(norm.output.to(self.dtype), parts, found), found
        )

    def _attend(self, flat: Tensor) -> Tensor:
        module = self.layer.self_attn
        *counts, values = (width // module.head_dim for width in self.project.heads.widths)
        heads = flat.unflatten(1, (-1, module.head_dim))[None]
        turned, value = heads.split([sum(counts), values], dim=2)
        if norms := self._head_norms():
            turned = torch.cat(list(map(_normed, norms, turned.split(counts, dim=2))), dim=2)
        cosine, sine = self.rotation
        turned = torch.addcmul(turned * cosine, turned.roll(module.head_dim // 2, -1), sine)
        query, key = turned.to(self.dtype).transpose(1, 2).split(counts, dim=1)
        options = {"scaling": module.scaling, "sliding_window": window_of(module)}
        value = value.transpose(1, 2)
        mixed, _ = tree_attention(module, query, key, value, None, self.plan, **options)
        return mixed.reshape(len(flat), -1)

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
