"""Fitting a model to run on prefix trees, where that is exact. Its other passes stay the same."""

from typing import Any

import torch
from transformers import AttentionInterface

from guessgym_train.grpo.tree.attention import tree_attention, window_of
from guessgym_train.grpo.tree.fusing import fuse, fuse_head
from guessgym_train.grpo.tree.products import keep_few_kernels
from guessgym_train.grpo.tree.trie import PrefixTree

_IMPLEMENTATION = "prefix_tree"


def decoder_layers(model: Any) -> list[torch.nn.Module]:
    depth = model.config.get_text_config().num_hidden_layers
    lists = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == depth]
    return list(lists[-1]) if lists else []  # a vision tower comes first


def enable_tree(model: Any) -> str | None:
    """Let the model take a tree's inputs, or say why it cannot."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or getattr(model, "_is_stateful", False):
        return "the model has recurrent or chunked layers"
    keep_few_kernels()
    fuse_head(model.get_output_embeddings())
    for layer in decoder_layers(model):
        fuse(layer)
        # On the attention itself, as checkpointing runs a layer again without its hooks.
        for module in layer.children():
            attends = "Attention" in type(module).__name__ and hasattr(module, "config")
            if attends and _start_attention not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_start_attention, with_kwargs=True)
                module.register_forward_hook(_end_attention, always_call=True)
    training = model.training
    try:
        if not _branches_are_independent(model.eval()):
            return "the model's attention gives other logits on a tree"
    except (TypeError, ValueError, RuntimeError, IndexError, KeyError) as error:
        return f"the model's attention does not run on a tree ({type(error).__name__})"
    finally:
        model.train(training)
    return None


def _start_attention(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if kwargs.get("attention_plan") is not None:
        vars(module)["_usual_attention"] = module.config._attn_implementation
        module.config._attn_implementation = _IMPLEMENTATION


def _end_attention(module: Any, *_: Any) -> None:
    if usual := vars(module).pop("_usual_attention", None):
        module.config._attn_implementation = usual


def _checked_attention(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses what the short trial at start-up could not notice."""
    if kwargs.get("sliding_window") != window_of(module) or kwargs.get("s_aux") is not None:
        raise ValueError("attention has a window or sinks that it does not hand over")
    return tree_attention(module, *args, **kwargs)


@torch.no_grad()
def _branches_are_independent(model: Any) -> bool:
    """Catches architectures that mix tokens by their order in the input."""
    tree, sequence = PrefixTree(), (5, 6, 7, 8)
    tree.add((5, 6, 9, 10, 11, 12))
    nodes = tree.add(sequence).tolist()
    on_tree = model(**tree.inputs(nodes, model.device)).logits.float()
    alone = model(input_ids=torch.tensor([sequence], device=model.device)).logits.float()
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    return on_tree.shape == alone.shape and bool(
        (on_tree - alone).norm() <= tolerance * alone.norm()
    )


AttentionInterface.register(_IMPLEMENTATION, _checked_attention)
