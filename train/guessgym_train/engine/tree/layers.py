"""Running a model's layers as `LlamaPass` on the tree, where they are of that design."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from guessgym_train.engine.tree.activations import ActivationCache, Recall
from guessgym_train.engine.tree.attention import window_of
from guessgym_train.engine.tree.kernels import kernels_for, plain
from guessgym_train.engine.tree.kernels.packing import matmul_dtype
from guessgym_train.engine.tree.llama import MIDDLE, OUTPUT, PARTS, LlamaPass, Norm, Parts
from guessgym_train.engine.tree.plan import AttentionPlan
from guessgym_train.engine.tree.projection import Gradients, Linear, Projection, linear_of

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


@dataclass
class TreePass:
    """What the layers of one pass share."""

    plan: AttentionPlan
    recording: ActivationCache | None = None
    recall: Recall | None = None
    rotation: tuple[Tensor, Tensor] | None = None  # made by the first layer


@dataclass
class FusedLayer:
    """It holds until the weights change."""

    layer: Any
    linears: list[list[Linear]]
    _parts: dict[torch.dtype, tuple[Parts, list[Tensor]]] = field(default_factory=dict)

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
        hidden, dtype = hidden[0], matmul_dtype(self.linears[0][0].weight)
        if dtype not in self._parts:
            parts = self._gathered(dtype)
            self._parts[dtype] = (
                parts,
                [weight for weight in parts.weights() if weight.requires_grad],
            )
        parts, trained = self._parts[dtype]
        if not context.rotation:
            cosine, sine = (each[0].contiguous() for each in kwargs["position_embeddings"])
            context.rotation = cosine, sine
        kernels = plain if dtype == torch.float16 else kernels_for(hidden)
        run = LlamaPass(self.layer, parts, context.plan, context.rotation, kernels)
        with torch.autocast(hidden.device.type, enabled=False):
            if torch.is_grad_enabled():
                return _Differentiable.apply(run, context.recall, hidden, *trained)[None]
            slots: list[Tensor | None] = [None] * len(PARTS)
            if context.recording and trained:
                likes = _likes(run, hidden)
                slots = context.recording.slots(self.layer, likes, hidden, context.plan.total)
            return run.forward(hidden, slots)[OUTPUT][None]

    @torch.no_grad()
    def _gathered(self, dtype: torch.dtype) -> Parts:
        layer, attention = self.layer, self.layer.self_attn
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += filter(None, map(attention._modules.get, ("q_norm", "k_norm")))
        first, second, *others = (Norm(each.weight, each.variance_epsilon) for each in norms)
        heads, output, inner, down = (Projection(each, dtype) for each in self.linears)
        how = attention.scaling, window_of(attention), dtype
        return Parts(heads, output, inner, down, first, second, others, *how)


def _is_checkpointed(layer: Any) -> bool:
    return bool(layer.gradient_checkpointing and layer.training)


def _likes(run: LlamaPass, hidden: Tensor) -> list[tuple[int, torch.dtype] | None]:
    """The width and type of each of `PARTS` that is worth its memory."""
    parts, state = run.parts, (hidden.shape[1], hidden.dtype)
    if _is_checkpointed(run.layer):
        return [None, None, None, state]
    return [
        (sum(parts.heads.widths), parts.dtype),
        state,
        (sum(parts.inner.widths), parts.dtype),
        state,
    ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, run: LlamaPass, recall: Recall | None, hidden: Tensor, *trained: Any
    ) -> Any:
        output, ctx.source = recall.output(run.layer, hidden) if recall else (None, None)
        projected = list[Tensor]()
        if output is None:
            *projected, output = run.forward(hidden, [None] * len(PARTS))
        ctx.run, ctx.recall, ctx.trained = run, recall, trained
        kept = [] if _is_checkpointed(run.layer) else projected
        ctx.save_for_backward(None if ctx.source else hidden, *kept)
        return output.to(hidden.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        run, recall, (hidden, *saved) = ctx.run, ctx.recall, ctx.saved_tensors
        found: Gradients = {}
        hidden = recall.part(ctx.source, OUTPUT) if ctx.source else hidden

        def known(part: int, nodes: slice) -> Tensor | None:
            rows = saved[part][nodes] if saved else recall and recall.part(run.layer, part, nodes)
            return rows if rows is None or part == MIDDLE else rows.to(run.parts.dtype)

        with torch.autocast(hidden.device.type, enabled=False):
            gradient = run.backward(hidden, known, gradients[0].contiguous(), found)
        return None, None, gradient, *(found[weight] for weight in ctx.trained)
