"""The models that are known to give the same numbers on a prefix tree. All others stay off it."""

import math
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

# Each is tested against its own forward pass. The last take photos too, and hold a family above.
FAMILIES = """cohere gemma gemma2 gemma3_text gemma4_text glm4 gpt2 gpt_neox granite llama ministral
mistral mixtral olmo2 olmo3 phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 starcoder2
""".split()  # noqa: SIM905
_WITH_VISION = ("gemma3", "gemma4", "idefics3", "llava", "mistral3", "smolvlm")
# Where the parts are defined that treat each token on its own.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear")),
    *("torch.nn.modules.normalization", "torch.nn.modules.sparse", "bitsandbytes.nn.modules"),
    *("transformers.activations", "transformers.pytorch_utils", "peft.utils.other"),
    *(f"peft.tuners.{name}" for name in ("lora.layer", "lora.dora", "lora.bnb", "ia3.layer")),
)
_LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "kernels")
_WATCHING_HOOKS = ("transformers.utils.output_capturing", "torch.utils.module_tracker")
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn", "proportional")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def tree_obstacle(model: Any, longest: float = math.inf, training: bool = True) -> str | None:
    """Why sequences of up to `longest` tokens need the model's own pass, if they do."""
    return next(chain(_of_design(model, longest), _of_changes(model, training)), None)


def without_adapter(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def wrapped(function: Any) -> Iterator[Any]:
    """A function or method, and all that it wraps."""
    while function is not None:
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__wrapped__", None)


def is_replaced(function: Any) -> bool:
    """By code from elsewhere. `functools.wraps` hides that from `__module__`."""
    homes = (
        getattr(f, "__globals__", {}).get("__name__", type(f).__module__) for f in wrapped(function)
    )
    return any(home.partition(".")[0] not in _LIBRARIES for home in homes)


def _of_design(model: Any, longest: float) -> Iterator[str]:
    base, home = without_adapter(model), type(without_adapter(model)).__module__
    if not home.startswith("transformers.models."):
        yield f"{type(base).__name__} is not one of transformers' own models"
    config = base.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or getattr(base, "_is_stateful", False):
        yield "the model has recurrent or chunked layers"
    for family in (config.model_type, base.config.model_type):
        if family not in FAMILIES and family not in _WITH_VISION:
            yield f"the attention of {family} models is not known to work on a tree"
    if config._attn_implementation not in _ATTENTIONS:
        yield f"the attention is {config._attn_implementation}"
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or getattr(config, "is_causal", True) is False:
        yield "the model's attention is not causal"
    rotations = getattr(config, "rope_parameters", None) or {}
    for rope in [rotations] if "rope_type" in rotations else filter(None, rotations.values()):
        limit = config.max_position_embeddings
        if rope["rope_type"] == "longrope":
            limit = rope["original_max_position_embeddings"]
        if rope["rope_type"] not in _FIXED_ROTATIONS and longest > limit:
            yield f"{rope['rope_type']} positions depend on the batch past {limit} tokens"
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "alora_invocation_tokens", None):
            yield "activated LoRA (alora_invocation_tokens) depends on a token's place"
        if adapter.peft_type not in ("LORA", "IA3") or getattr(adapter, "arrow_config", None):
            yield f"the adapter is of the kind {type(adapter).__name__}"
    if len({weight.device for weight in base.parameters()}) > 1:
        yield "the model is spread over several devices"


def _of_changes(model: Any, training: bool) -> Iterator[str]:
    base = without_adapter(model)
    decoder, embedding = base.get_decoder(), base.get_input_embeddings()
    own = type(decoder).__module__
    in_use = {*decoder.modules(), *base.get_output_embeddings().modules()}
    for name, part in vars(sys.modules[own]).items():
        if re.fullmatch("[a-z_]*(rotary|rotate|attention|mask)[a-z_]*", name) and is_replaced(part):
            yield f"{name} has been replaced"
    if _has_hooks(nn.modules.module, "_global"):
        yield "there is a hook on all modules"
    if not _only_watched(embedding):
        yield "a hook changes the input embeddings"
    replaced = {kind: is_replaced(kind.forward) for kind in {type(m) for m in model.modules()}}
    for name, part in model.named_modules():
        name, kind, forward = name or "the model", type(part), vars(part).get("forward")
        if part is embedding:
            continue
        if replaced[kind] or part._compiled_call_impl or (forward and is_replaced(forward)):
            yield f"the forward pass of {name} has been replaced"
        if _has_hooks(part):
            yield f"{name} has a hook"
        if part in in_use and kind.__module__ != own and kind.__module__ not in _TOKENWISE:
            yield f"{name} is a {kind.__name__}, which may mix tokens"
        rates = ["p"] if isinstance(part, nn.Dropout) else ["attention_dropout", "jitter_noise"]
        noisy = any(isinstance(rate := vars(part).get(r), float) and rate > 0 for r in rates)
        if noisy and part in in_use and training and ".lora_dropout." not in name:
            yield f"{name} has dropout or noise of its own (see disable_dropout)"


def _has_hooks(holder: Any, prefix: str = "") -> bool:
    hooks = (hook for name in _HOOKS for hook in getattr(holder, prefix + name).values())
    return any(getattr(hook, "__module__", "") not in _WATCHING_HOOKS for hook in hooks)


def _only_watched(embedding: nn.Module) -> bool:
    """Counting tokens, or asking for their gradient, changes nothing."""
    if not _has_hooks(embedding) and "forward" not in vars(embedding):
        return True
    ids = torch.arange(8, device=next(embedding.parameters()).device).view(2, 4)
    with torch.random.fork_rng([ids.device] if ids.is_cuda else []), torch.no_grad():
        try:
            return bool(embedding(ids).equal(type(embedding).forward(embedding, ids)))
        except Exception:  # it expects the real batch
            return False
