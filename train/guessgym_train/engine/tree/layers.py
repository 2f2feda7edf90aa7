"""Running a model's layers as `LlamaPass` on the tree, where they are of that design."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from guessgym_train.engine.tree.activations import ActivationCache, Recall
from guessgym_train.engine.tree.kernels.matmul import has_native_bf16
from guessgym_train.engine.tree.llama import LlamaPass, Projections, rotation
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.projection import Gradients, Linear, Projection, linear_of

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


@dataclass
class TreePass:
    """What the layers of one pass share."""

    plan: AttentionPlan
    recording: ActivationCache | None = None
    recall: Recall | None = None
    long_replies: bool = False
    rotation: tuple[Tensor, Tensor] | None = None  # made by the first layer


@dataclass
class FusedLayer:
    """It holds until the weights change."""

    layer: Any
    linears: list[list[Linear]]
    _projections: dict[torch.dtype, Projections] = field(default_factory=dict)

    @classmethod
    def of(cls, layer: Any) -> "FusedLayer | None":
        family = type(layer).__name__.removesuffix("DecoderLayer")
        if family not in _FAMILIES:
            return None
        attention, mlp = layer.self_attn, layer.mlp
        norms = [p for m in (layer, attention) for n, p in m.named_children() if n.endswith("norm")]
        kinds = {type(part).__name__.removeprefix(family) for part in (attention, mlp, *norms)}
        if kinds != {"Attention", "MLP", "RMSNorm"} or "SiLU" not in type(mlp.act_fn).__name__:
            return None
        heads = [attention.q_proj, attention.k_proj, attention.v_proj]
        stacks = [heads, [attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
        linears = [list(filter(None, map(linear_of, stack))) for stack in stacks]
        return cls(layer, linears) if list(map(len, linears)) == list(map(len, stacks)) else None

    def forward(self, context: TreePass, hidden: Tensor, *_: Any, **kwargs: Any) -> Tensor:
        device, dtype = hidden.device, self.linears[0][0].weight.dtype
        # Emulated bf16 is both slower and less exact than float32.
        if torch.is_autocast_enabled(device.type) and (
            not hidden.is_cpu or has_native_bf16(device)
        ):
            dtype = torch.get_autocast_dtype(device.type)
        if dtype not in self._projections:
            with torch.no_grad():
                stacks = (Projection(each, dtype, context.long_replies) for each in self.linears)
                self._projections[dtype] = Projections(*stacks)
        context.rotation = context.rotation or rotation(*kwargs["position_embeddings"])
        run = LlamaPass(self.layer, self._projections[dtype], context.plan, context.rotation, dtype)
        with torch.autocast(device.type, enabled=False):
            if torch.is_grad_enabled():
                trained = [weight for weight in run.weights() if weight.requires_grad]
                return _Differentiable.apply(run, context, hidden.squeeze(0), *trained)[None]
            return _output(run, context, hidden.squeeze(0))[0][None]


def _output(run: LlamaPass, context: TreePass, hidden: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """With the projections, if they had to be computed and are worth their memory."""
    if context.recall and (known := context.recall.output(run.layer)) is not None:
        return known, ()
    projected = run.projected(hidden)
    output = run.output(hidden, projected)
    if run.layer.gradient_checkpointing and run.layer.training:
        projected = ()
    if context.recording and any(weight.requires_grad for weight in run.weights()):
        context.recording.record(run.layer, output, projected, run.plan.total)
    return output, projected


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: LlamaPass, context: TreePass, hidden: Tensor, *trained: Any) -> Any:
        output, projected = _output(run, context, hidden)
        ctx.run, ctx.recall, ctx.trained = run, context.recall, trained
        ctx.save_for_backward(hidden, *projected)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        run, (hidden, *projected) = ctx.run, ctx.saved_tensors
        found: Gradients = {}
        with torch.autocast(hidden.device.type, enabled=False):
            if not projected and ctx.recall:
                projected = [each.to(run.dtype) for each in ctx.recall.projected(run.layer)]
            gradient = run.backward(hidden, projected or run.projected(hidden), gradients[0], found)
        return None, None, gradient, *(found[weight] for weight in ctx.trained)
