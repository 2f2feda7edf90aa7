"""Switching a model to tree attention, where that is exact."""

from typing import Any

import torch

from guessgym_train.tree.attention import IMPLEMENTATION
from guessgym_train.tree.trie import PrefixTree


def enable_tree(model: Any) -> str | None:
    """Turn tree attention on, or leave the model as it was and say why."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if "sliding_attention" in kinds or (not kinds and getattr(config, "sliding_window", None)):
        return "the model has a sliding window"
    if kinds - {"full_attention"} or getattr(model, "_is_stateful", False):
        return "the model has recurrent or chunked layers"
    if getattr(config, "attn_logit_softcapping", None):
        return "the model caps its attention logits"
    previous = model.config._attn_implementation
    if previous != "sdpa":
        return f"the model's attention is {previous}, not sdpa"
    model.set_attn_implementation(IMPLEMENTATION)
    try:
        if _branches_are_independent(model):
            return None
        reason = "the model gives other logits on a tree"
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        reason = f"the model does not run on a tree ({type(error).__name__})"
    model.set_attn_implementation(previous)
    return reason


@torch.inference_mode()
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
