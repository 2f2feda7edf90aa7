"""The models that are known to give the same numbers on a prefix tree. All others stay off it."""

import math
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from types import ModuleType

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

# Each is tested against its own forward pass.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gemma4_text", "glm4", "gpt2", "gpt_neox"),
    *("granite", "granitemoehybrid", "lfm2", "llama", "ministral", "mistral", "mixtral"),
    *("olmo2", "olmo3", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("smollm3", "starcoder2"),
)
# These take photos too, and their text decoder is of a family above.
_WITH_VISION = ("gemma3", "gemma4", "idefics3", "llava", "mistral3", "smolvlm")
_LAYER_TYPES = {"full_attention", "sliding_attention", "conv"}
_ATTENTIONS = ("eager", "sdpa", "flex_attention", *(f"flash_attention_{n}" for n in (2, 3, 4)))
_FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn", "proportional")

# The modules that these files define treat each token on its own.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}" for name in ("activation", "container", "dropout", "linear")),
    *("torch.nn.modules.normalization", "torch.nn.modules.sparse", "bitsandbytes.nn.modules"),
    *("transformers.activations", "transformers.pytorch_utils", "peft.utils.other"),
    *(f"peft.tuners.{name}" for name in ("lora.layer", "lora.dora", "lora.bnb", "ia3.layer")),
)
_LIBRARIES = ("torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "kernels")
# The tree does the work of a family's functions with such names in its own way.
_MIXING_FUNCTION = re.compile("[a-z_]*(rotary|rotate|attention|mask|conv1d)[a-z_]*")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_WATCHING_HOOKS = ("transformers.utils.output_capturing", "torch.utils.module_tracker")


def tree_obstacle(
    model: PreTrainedModel, longest: float = math.inf, training: bool = True
) -> str | None:
    """Return why sequences of up to `longest` tokens need the model's own pass, if they do."""
    reasons = chain(
        _architecture_obstacles(without_adapter(model)),
        _position_obstacles(model.config.get_text_config(), longest),
        _adapter_obstacles(model),
        _global_obstacles(without_adapter(model)),
        _module_obstacles(model, training),
    )
    return next(reasons, None)


def without_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model inside PEFT's wrapper. Its layers keep their adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def wrapped(function: Callable[..., object] | None) -> Iterator[Callable[..., object]]:
    """Yield a function or method, and then all that it wraps."""
    while function is not None:
        function = getattr(function, "__func__", function)
        assert function is not None
        yield function
        function = getattr(function, "__wrapped__", None)


def is_replaced(function: Callable[..., object]) -> bool:
    """Tell whether any of the function's code comes from outside the known libraries."""
    for layer in wrapped(function):
        # `functools.wraps` copies `__module__`, but a function's globals tell where it was written.
        home = getattr(layer, "__globals__", {}).get("__name__", type(layer).__module__)
        if home.partition(".")[0] not in _LIBRARIES:
            return True
    return False


def _architecture_obstacles(base: PreTrainedModel) -> Iterator[str]:
    if not type(base).__module__.startswith("transformers.models."):
        yield f"{type(base).__name__} is not one of transformers' own models"
    config = base.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types - _LAYER_TYPES or getattr(base, "_is_stateful", False):
        yield "the model has recurrent or chunked layers"
    for family in (config.model_type, base.config.model_type):
        if family not in FAMILIES and family not in _WITH_VISION:
            yield f"the attention of {family} models is not known to work on a tree"
    if config._attn_implementation not in _ATTENTIONS:
        yield f"the attention is {config._attn_implementation}"
    if "sliding_attention" in layer_types and _slides_by_mask_alone(config):
        yield "the model's sliding window is only in its attention mask"
    bidirectional = getattr(config, "use_bidirectional_attention", None)
    if bidirectional not in (None, False, "vision") or getattr(config, "is_causal", True) is False:
        yield "the model's attention is not causal"
    if len({weight.device for weight in base.parameters()}) > 1:
        yield "the model is spread over several devices"


def _slides_by_mask_alone(config: PreTrainedConfig) -> bool:
    """Tell whether sliding layers keep their window from the attention function, and so from us."""
    if config.model_type == "smollm3":
        return not config.use_sliding_window
    return config.model_type == "qwen2_moe"


def _position_obstacles(config: PreTrainedConfig, longest: float) -> Iterator[str]:
    """Past some length, certain rotary embeddings change with the longest sequence of a batch."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # There is either one embedding, or one for each type of layer.
    embeddings = [parameters] if "rope_type" in parameters else parameters.values()
    for embedding in embeddings:
        if not embedding or embedding["rope_type"] in _FIXED_ROTATIONS:
            continue
        limit = config.max_position_embeddings
        if embedding["rope_type"] == "longrope":
            limit = embedding["original_max_position_embeddings"]
        if longest > limit:
            yield f"{embedding['rope_type']} positions depend on the batch past {limit} tokens"


def _adapter_obstacles(model: PreTrainedModel) -> Iterator[str]:
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "alora_invocation_tokens", None):
            yield "activated LoRA (alora_invocation_tokens) depends on a token's place"
        if adapter.peft_type not in ("LORA", "IA3") or getattr(adapter, "arrow_config", None):
            yield f"the adapter is of the kind {type(adapter).__name__}"


def _global_obstacles(base: PreTrainedModel) -> Iterator[str]:
    """Yield what has been changed in the family's source file, or in all of PyTorch's modules."""
    source = sys.modules[type(base.get_decoder()).__module__]
    for name, function in vars(source).items():
        if _MIXING_FUNCTION.fullmatch(name) and is_replaced(function):
            yield f"{name} has been replaced"
    if _has_hooks(nn.modules.module, prefix="_global"):
        yield "there is a hook on all modules"


def _module_obstacles(model: PreTrainedModel, training: bool) -> Iterator[str]:
    """Yield what has been done to any one module of the model."""
    base = without_adapter(model)
    decoder = base.get_decoder()
    embedding = base.get_input_embeddings()
    if not _is_only_watched(embedding):
        yield "a hook changes the input embeddings"
    in_use = {*decoder.modules(), *base.get_output_embeddings().modules()}
    classes = {type(module) for module in model.modules()}
    replaced_classes = {kind for kind in classes if is_replaced(kind.forward)}
    for path, module in model.named_modules():
        if module is embedding:
            continue
        name = path or "the model"
        if type(module) in replaced_classes or _has_foreign_forward(module):
            yield f"the forward pass of {name} has been replaced"
        if _has_hooks(module):
            yield f"{name} has a hook"
        if module not in in_use:
            continue
        if _may_mix_tokens(path, module, decoder):
            yield f"{name} is a {type(module).__name__}, which may mix tokens"
        if training and ".lora_dropout." not in path and _is_noisy(module):
            yield f"{name} has dropout or noise of its own (see disable_dropout)"


def _has_foreign_forward(module: nn.Module) -> bool:
    """Tell whether this one module was compiled, or given a `forward` from elsewhere."""
    if module._compiled_call_impl:
        return True
    forward = vars(module).get("forward")
    return forward is not None and is_replaced(forward)


def _may_mix_tokens(path: str, module: nn.Module, decoder: nn.Module) -> bool:
    if path.endswith(".conv.conv"):
        # The tree computes LFM2's convolution from its weights, so nothing may wrap it.
        return type(module) is not nn.Conv1d
    home = type(module).__module__
    return home != type(decoder).__module__ and home not in _TOKENWISE


def _is_noisy(module: nn.Module) -> bool:
    names = ("p",) if isinstance(module, nn.Dropout) else ("attention_dropout", "jitter_noise")
    for name in names:
        rate = vars(module).get(name)
        if isinstance(rate, float) and rate > 0:
            return True
    return False


def _has_hooks(holder: nn.Module | ModuleType, prefix: str = "") -> bool:
    """Tell whether it has a hook that may do more than watch."""
    for name in _HOOKS:
        for hook in getattr(holder, prefix + name).values():
            if getattr(hook, "__module__", "") not in _WATCHING_HOOKS:
                return True
    return False


def _is_only_watched(embedding: nn.Module) -> bool:
    """Tell whether any hooks leave the embeddings as they are, as one that counts tokens does."""
    if not _has_hooks(embedding) and "forward" not in vars(embedding):
        return True
    ids = torch.arange(8, device=next(embedding.parameters()).device).view(2, 4)
    devices = [ids.device] if ids.is_cuda else []
    with torch.random.fork_rng(devices), torch.no_grad():
        try:
            return bool(embedding(ids).equal(type(embedding).forward(embedding, ids)))
        except Exception:  # The hook expects the real batch.
            return False
