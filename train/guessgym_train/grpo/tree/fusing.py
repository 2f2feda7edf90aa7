"""Running a model's layers as `LlamaPass` on the tree, where they are of that design."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from guessgym_train.grpo.tree.llama import LlamaPass, Projections, rotation
from guessgym_train.grpo.tree.products import has_native_bf16, product
from guessgym_train.grpo.tree.projection import Gradients, Projection, linear_of

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")


def fuse(layer: Any) -> None:
    """Leaves alone a layer that a hook, a kernel or another kind of adapter has changed."""
    kind = type(layer)
    family = kind.__name__.removesuffix("DecoderLayer")
    if family not in _FAMILIES or not kind.__module__.startswith("transformers.models."):
        return
    norms = [part for name, part in layer.named_modules() if name.endswith("norm")]
    kinds = {type(part).__name__ for part in (layer.self_attn, layer.mlp, *norms)}
    if (
        kinds == {f"{family}Attention", f"{family}MLP", f"{family}RMSNorm"}
        and layer.self_attn.config.hidden_act == "silu"
        and not any(
            "forward" in vars(part) or part._forward_hooks or part._forward_pre_hooks
            for part in layer.modules()
        )
    ):
        layer.forward = MethodType(_forward, layer)


def fuse_head(head: Any) -> None:
    """In decoding, the output head is one more product of few rows."""
    if type(head) is nn.Linear and head.bias is None and "forward" not in vars(head):
        head.forward = MethodType(_head_forward, head)


def _head_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    plain = type(head.weight) is nn.Parameter and head.weight.dtype == hidden.dtype
    if plain and torch.is_inference_mode_enabled() and hidden.shape[:-2] == (1,):
        return product(hidden[0], [head.weight])[None]
    return nn.Linear.forward(head, hidden)


def _forward(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    plan, device = kwargs.get("attention_plan"), hidden.device
    dtype = layer.self_attn.q_proj.weight.dtype
    # Emulated bf16 is both slower and less exact than float32.
    if torch.is_autocast_enabled(device.type) and (not hidden.is_cpu or has_native_bf16(device)):
        dtype = torch.get_autocast_dtype(device.type)
    if plan is not None and (layer, dtype) not in plan.projections:
        plan.projections[layer, dtype] = _projections(layer, dtype, plan.long_replies)
    if plan is None or not (projections := plan.projections[layer, dtype]):
        return type(layer).forward(layer, hidden, *args, **kwargs)
    plan.rotation = plan.rotation or rotation(*kwargs["position_embeddings"])
    run, rows = LlamaPass(layer, projections, plan, plan.rotation, dtype), hidden.squeeze(0)
    with torch.autocast(device.type, enabled=False):
        if torch.is_grad_enabled():
            trained = [weight for weight in run.weights() if weight.requires_grad]
            return _Differentiable.apply(run, rows, *trained)[None]
        return _output(run, rows)[0][None]


@torch.no_grad()
def _projections(layer: Any, dtype: torch.dtype, long_replies: bool) -> Projections | None:
    attention, mlp, found = layer.self_attn, layer.mlp, []
    for modules in (
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ):
        if len(linears := list(filter(None, map(linear_of, modules)))) < len(modules):
            return None
        found.append(Projection(linears, dtype, long_replies))
    return Projections(*found)


def _output(run: LlamaPass, hidden: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    """With the products, if they had to be computed."""
    tape, recall = run.plan.tape, run.plan.recall
    if recall and (known := recall.output(run.layer)) is not None:
        return known, ()
    products = run.products(hidden)
    output = run.output(hidden, products)
    if tape and any(weight.requires_grad for weight in run.weights()):
        tape.record(run.layer, output, () if _saves_memory(run.layer) else products, run.plan.total)
    return output, products


def _saves_memory(layer: Any) -> bool:
    return bool(layer.gradient_checkpointing and layer.training)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: LlamaPass, hidden: Tensor, *trained: Tensor) -> Tensor:
        output, products = _output(run, hidden)
        ctx.run, ctx.trained = run, trained
        ctx.save_for_backward(hidden, *(() if _saves_memory(run.layer) else products))
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        run, (hidden, *products) = ctx.run, ctx.saved_tensors
        found: Gradients = {}
        with torch.autocast(hidden.device.type, enabled=False):
            if not products and run.plan.recall:
                products = [each.to(run.dtype) for each in run.plan.recall.products(run.layer)]
            gradient = run.backward(hidden, products or run.products(hidden), gradients[0], found)
        return None, gradient, *(found[weight] for weight in ctx.trained)
