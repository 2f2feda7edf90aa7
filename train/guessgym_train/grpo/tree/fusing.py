"""Running a model's layers as `LlamaPass` on the tree, where they are of that design."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from guessgym_train.grpo.tree.llama import LlamaPass, Projections, rotation
from guessgym_train.grpo.tree.projection import Gradients, projection_of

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


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _forward(layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    plan = kwargs.get("attention_plan")
    if plan is None or not (projections := _projections(layer)):
        return type(layer).forward(layer, hidden, *args, **kwargs)
    device, dtype = hidden.device, projections.query.weight.dtype
    # Emulated bf16 is both slower and less exact than float32.
    if torch.is_autocast_enabled(device.type) and (not hidden.is_cpu or has_native_bf16(device)):
        dtype = torch.get_autocast_dtype(device.type)
    plan.rotation = plan.rotation or rotation(*kwargs["position_embeddings"])
    run, rows = LlamaPass(layer, projections, plan, plan.rotation, dtype), hidden.squeeze(0)
    with torch.autocast(device.type, enabled=False):
        if torch.is_grad_enabled():
            trained = [weight for weight in run.weights() if weight.requires_grad]
            return _Differentiable.apply(run, rows, *trained)[None]
        return _output(run, rows)[0][None]


def _projections(layer: Any) -> Projections | None:
    attention, mlp = layer.self_attn, layer.mlp
    modules = [getattr(attention, f"{name}_proj") for name in "qkvo"]
    found = list(
        filter(None, map(projection_of, [*modules, mlp.gate_proj, mlp.up_proj, mlp.down_proj]))
    )
    return Projections(*found) if len(found) == len(Projections._fields) else None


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
