"""What a fused layer computes between its matmuls: norms, attention, gates and convolutions.

Matrices have a row for each node. Each `backward` adds its weights' gradients to `found`.
"""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from guessgym_train.engine.tree.projection import Gradients, add_to
from guessgym_train.engine.tree.tree_pass import Rotation, TreePass
from guessgym_train.engine.tree.trie import NO_NODE

_FORWARD = 1
_BACKWARD = -1  # Rotating the other way gives the gradient of a rotation.


class LayerPass(NamedTuple):
    """What one layer computes with in one pass."""

    tree_pass: TreePass
    rotation: Rotation
    kernels: ModuleType


@dataclass
class Norm:
    """An RMS norm, which multiplies by `offset + weight`. It holds until the weight changes."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0

    @cached_property
    def _gain(self) -> Tensor:
        return self.weight.detach().float() + self.offset

    def forward(self, kernels: ModuleType, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the normed rows in `dtype`."""
        return kernels.norm(rows, self._gain, self.epsilon, dtype)

    def backward(
        self,
        kernels: ModuleType,
        rows: Tensor,
        gradient: Tensor,
        found: Gradients,
        onto: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the normed rows, and the gradient of `rows` added to `onto`."""
        if self.weight.requires_grad:
            unit = kernels.norm(rows, torch.ones_like(self._gain), self.epsilon, torch.float32)
            add_to(found, self.weight, (gradient * unit).sum(dim=0))
        return kernels.norm_back(rows, self._gain, self.epsilon, gradient, onto)


class Operation(Protocol):
    """What a branch computes between its two matmuls."""

    def weights(self) -> list[Tensor]:
        """Return the weights of its own, if it has any."""
        return []

    def forward(self, run: LayerPass, inner: Tensor) -> Tensor:
        """Return the second matmul's input, given the first one's output."""

    def backward(
        self, run: LayerPass, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        """Return what `forward` does, and the gradient of `inner`."""


class SiluGate(Operation):
    """`silu(gate) * up`, where the two stand side by side."""

    def forward(self, run: LayerPass, inner: Tensor) -> Tensor:
        return run.kernels.gate(inner)

    def backward(
        self, run: LayerPass, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        return run.kernels.gate_back(inner, gradient)


class GeluGate(Operation):
    """`gelu(gate) * up`, where the two stand side by side, with GELU approximated by tanh."""

    def forward(self, run: LayerPass, inner: Tensor) -> Tensor:
        gate, up = inner.chunk(2, dim=1)
        return functional.gelu(gate, approximate="tanh").mul_(up)

    def backward(
        self, run: LayerPass, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        gate, up = inner.chunk(2, dim=1)
        activated = functional.gelu(gate, approximate="tanh")
        gate_gradient = torch.ops.aten.gelu_backward(gradient * up, gate, approximate="tanh")
        up_gradient = gradient * activated
        return activated * up, torch.cat([gate_gradient, up_gradient], dim=1)


class Attention(Operation):
    """Attention with rotary positions, on the heads of queries, keys and values side by side."""

    def __init__(
        self,
        module: nn.Module,
        window: int | None = None,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """`head_norms` are applied to each head of the queries, and of the keys."""
        self._module = module
        self._scale = cast(float, module.scaling)
        self._window = window
        self._head_norms = head_norms
        self._repeats = cast(int, module.num_key_value_groups)  # query heads for each key head

    def weights(self) -> list[Tensor]:
        return [norm.weight for norm in self._head_norms or ()]

    def forward(self, run: LayerPass, inner: Tensor) -> Tensor:
        queries, pairs = self._queries_and_pairs(run, inner)
        return run.kernels.attend(queries, pairs, run.tree_pass.plan, self._scale, self._window)

    def backward(
        self, run: LayerPass, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        queries, pairs = self._queries_and_pairs(run, inner)
        attended, query_gradient, pair_gradient = run.kernels.attend_back(
            queries, pairs, run.tree_pass.plan, self._scale, self._window, gradient
        )
        key_gradient, value_gradient = (half.flatten(1) for half in pair_gradient.chunk(2, dim=2))
        query_gradient = run.kernels.rotate(query_gradient, *run.rotation, _BACKWARD)
        key_gradient = run.kernels.rotate(key_gradient, *run.rotation, _BACKWARD)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            queries, keys, _ = inner.split(self._widths(inner), dim=1)
            query_gradient = _norm_heads_back(run, query_norm, queries, query_gradient, found)
            key_gradient = _norm_heads_back(run, key_norm, keys, key_gradient, found)
        return attended, torch.cat([query_gradient, key_gradient, value_gradient], dim=1)

    def _widths(self, inner: Tensor) -> tuple[int, int, int]:
        """Return how many columns are of queries, of keys and of values."""
        key_width = inner.shape[1] // (self._repeats + 2)
        return self._repeats * key_width, key_width, key_width

    def _queries_and_pairs(self, run: LayerPass, inner: Tensor) -> tuple[Tensor, Tensor]:
        """Return this pass's rotated queries, and the keys and values of all nodes."""
        query_width, key_width, _ = self._widths(inner)
        unrotated = inner[:, : query_width + key_width]
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            queries = _norm_heads(run, query_norm, unrotated[:, :query_width])
            keys = _norm_heads(run, key_norm, unrotated[:, query_width:])
            unrotated = torch.cat([queries, keys], dim=1)
        rotated = run.kernels.rotate(unrotated, *run.rotation, _FORWARD)
        nodes, head_width = run.rotation.cosine.shape
        keys = rotated[:, query_width:].view(nodes, -1, head_width)
        values = inner[:, query_width + key_width :].view(nodes, -1, head_width)
        return rotated[:, :query_width], run.tree_pass.plan.pairs(self._module, keys, values)


def _norm_heads(run: LayerPass, norm: Norm, heads: Tensor) -> Tensor:
    rows = heads.reshape(-1, len(norm.weight))
    return norm.forward(run.kernels, rows, heads.dtype).view(heads.shape)


def _norm_heads_back(
    run: LayerPass, norm: Norm, heads: Tensor, gradient: Tensor, found: Gradients
) -> Tensor:
    rows = heads.reshape(-1, len(norm.weight))
    _, rows_gradient = norm.backward(run.kernels, rows, gradient.view(rows.shape), found)
    return rows_gradient.view(heads.shape)


class GatedConvolution(Operation):
    """`C * conv(B * x)`, where the three stand side by side, with a causal depthwise convolution.

    On a tree, the positions before a node are its ancestors. So `B * x` is cached for each node.
    """

    def __init__(self, convolution: nn.Conv1d) -> None:
        self._convolution = convolution

    def weights(self) -> list[Tensor]:
        return list(self._convolution.parameters())

    def on_tree(self, tree_pass: TreePass, inner: Tensor) -> Tensor:
        """Do the same as `forward`, in a way that autograd can follow."""
        input_gate, output_gate, inputs = inner.chunk(3, dim=1)
        history = tree_pass.with_earlier_nodes(self._convolution, input_gate * inputs)
        taps = self._convolution.weight[:, 0].T.float()  # window × channels, the latest last
        windows = tree_pass.windows(len(taps))
        seen = functional.embedding(windows.clamp(min=0), history)
        seen = seen.masked_fill(windows[..., None] == NO_NODE, 0)
        convolved = (seen * taps).sum(dim=1)
        if self._convolution.bias is not None:
            convolved = convolved + self._convolution.bias
        return (output_gate * convolved).to(inner.dtype)

    def forward(self, run: LayerPass, inner: Tensor) -> Tensor:
        return self.on_tree(run.tree_pass, inner)

    def backward(
        self, run: LayerPass, inner: Tensor, gradient: Tensor, found: Gradients
    ) -> tuple[Tensor, Tensor]:
        inner = inner.detach().requires_grad_()
        trained = [weight for weight in self.weights() if weight.requires_grad]
        with torch.enable_grad():
            output = self.forward(run, inner)
        inner_gradient, *others = torch.autograd.grad(output, [inner, *trained], gradient)
        for weight, weight_gradient in zip(trained, others, strict=True):
            add_to(found, weight, weight_gradient)
        return output.detach(), inner_gradient
