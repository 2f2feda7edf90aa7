"""The stand-in for a decoder layer's forward pass, and its link to autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from guessgym_train.engine.tree.activations import NOTHING, Activations, Layout, RowType
from guessgym_train.engine.tree.fused.branch import Branch, LayerDesign
from guessgym_train.engine.tree.fused.operations import LayerPass
from guessgym_train.engine.tree.kernels import kernels_for, plain
from guessgym_train.engine.tree.kernels.packing import matmul_dtype
from guessgym_train.engine.tree.projection import Gradients, Linear
from guessgym_train.engine.tree.tree_pass import TreePass

_MLP_ROWS_AT_ONCE = 640  # in the backward pass on a CPU, so that they stay in its cache


class _Branches(NamedTuple):
    """A layer's two branches in one type of numbers, and those of their weights that train."""

    layer: nn.Module
    mixer: Branch
    mlp: Branch
    trained: list[Tensor]

    @property
    def is_checkpointed(self) -> bool:
        """Whether the layer is to keep nothing but its input for the backward pass."""
        return bool(self.layer.gradient_checkpointing and self.layer.training)

    def layouts(self, hidden: Tensor) -> tuple[Layout, Layout]:
        """Return, for each branch, the activations that are worth their memory."""
        state = RowType(hidden.shape[1], hidden.dtype)
        if self.is_checkpointed:
            return Layout(None, None, None), Layout(None, None, state)
        return self.mixer.layout(state), self.mlp.layout(state)

    def forward(
        self,
        run: LayerPass,
        hidden: Tensor,
        mixer_into: Activations = NOTHING,
        mlp_into: Activations = NOTHING,
    ) -> tuple[Activations, Activations]:
        """Return the activations of both branches."""
        of_mixer = self.mixer.forward(run, hidden, mixer_into)
        assert of_mixer.output is not None
        return of_mixer, self.mlp.forward(run, of_mixer.output, mlp_into)


class FusedLayer:
    """A decoder layer that runs on the tree's kernels. It holds until the weights change."""

    def __init__(
        self,
        layer: nn.Module,
        design: LayerDesign,
        mixer_linears: list[Linear],
        mlp_linears: list[Linear],
    ) -> None:
        self._layer = layer
        self._design = design
        self._mixer_linears = mixer_linears
        self._mlp_linears = mlp_linears
        self._branches: dict[torch.dtype, _Branches] = {}

    @classmethod
    def of(cls, layer: nn.Module, design: LayerDesign) -> "FusedLayer | None":
        """Fuse the layer, unless its adapter is more than plain LoRA."""
        mixer_linears = design.mixer.linears()
        mlp_linears = design.mlp.linears()
        if mixer_linears is None or mlp_linears is None:
            return None
        return cls(layer, design, mixer_linears, mlp_linears)

    def forward(
        self,
        hidden: Tensor,
        *_: object,
        tree_pass: TreePass,
        position_embeddings: tuple[Tensor, Tensor],
        **__: object,
    ) -> Tensor:
        """Take the place of the layer's own `forward`, on a batch of one row of nodes."""
        hidden = hidden[0]
        dtype = matmul_dtype(self._mixer_linears[0].weight)
        if dtype not in self._branches:
            self._branches[dtype] = self._make_branches(dtype)
        branches = self._branches[dtype]
        kernels = plain if dtype == torch.float16 else kernels_for(hidden)
        run = LayerPass(tree_pass, tree_pass.rotation(*position_embeddings), kernels)
        with torch.autocast(hidden.device.type, enabled=False):
            if torch.is_grad_enabled():
                return _Differentiable.apply(branches, run, hidden, *branches.trained)[None]
            slots = []
            if tree_pass.recording and branches.trained:
                layouts = branches.layouts(hidden)
                slots = tree_pass.recording.slots(
                    self._layer, layouts, hidden, tree_pass.plan.total
                )
            output = branches.forward(run, hidden, *slots)[1].output
            assert output is not None
            return output[None]

    @torch.no_grad()
    def _make_branches(self, dtype: torch.dtype) -> _Branches:
        mixer = Branch(self._design.mixer, self._mixer_linears, dtype)
        mlp = Branch(self._design.mlp, self._mlp_linears, dtype)
        trained = [weight for weight in mixer.weights() + mlp.weights() if weight.requires_grad]
        return _Branches(self._layer, mixer, mlp, trained)


class _Differentiable(torch.autograd.Function):
    """A fused layer for autograd. What sampling has recorded is looked up, and not computed."""

    @staticmethod
    def forward(
        ctx: Any, branches: _Branches, run: LayerPass, hidden: Tensor, *_: Tensor
    ) -> Tensor:
        ctx.branches = branches
        ctx.run = run
        recall = run.tree_pass.recall
        # An input that can be looked up again need not be held until the backward pass.
        ctx.layer_below = recall.layer_that_gave(hidden) if recall else None
        saved_input = None if ctx.layer_below else hidden
        output = recall.next_output(branches.layer) if recall else None
        ctx.is_recalled = output is not None
        activations: list[Tensor | None] = []
        if output is None:
            of_mixer, of_mlp = branches.forward(run, hidden)
            output = of_mlp.output
            if not branches.is_checkpointed:
                activations = [*of_mixer, of_mlp.inner, of_mlp.projected]
        ctx.save_for_backward(saved_input, *activations)
        assert output is not None
        return output.to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        branches: _Branches = ctx.branches
        run: LayerPass = ctx.run
        recall = ctx.run.tree_pass.recall
        hidden, *saved = ctx.saved_tensors
        of_mixer = Activations(*saved[: len(NOTHING)])
        of_mlp = Activations(*saved[len(NOTHING) :])
        if ctx.layer_below:
            hidden = recall.output(ctx.layer_below)
        if ctx.is_recalled:
            of_mixer = recall.of_mixer(branches.layer)

        gradient = gradients[0].contiguous()
        found: Gradients = {}
        with torch.autocast(hidden.device.type, enabled=False):
            if of_mixer.output is None:
                of_mixer = branches.mixer.forward(run, hidden, NOTHING)
            middle = of_mixer.output
            assert middle is not None
            parts = []
            for nodes in _mlp_spans(hidden):
                kept = recall.of_mlp(branches.layer, nodes) if ctx.is_recalled else of_mlp.at(nodes)
                parts.append(
                    branches.mlp.backward(run, middle[nodes], kept, gradient[nodes], found)
                )
            gradient = branches.mixer.backward(run, hidden, of_mixer, torch.cat(parts), found)
        return None, None, gradient, *(found[weight] for weight in branches.trained)


def _mlp_spans(hidden: Tensor) -> list[slice]:
    """Cut the nodes into spans of even size, for the MLP's backward pass."""
    nodes = len(hidden)
    spans = math.ceil(nodes / _MLP_ROWS_AT_ONCE) if hidden.is_cpu else 1
    size = math.ceil(nodes / spans)
    return [slice(start, start + size) for start in range(0, nodes, size)]
