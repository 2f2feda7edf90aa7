"""What of TRL's own sampling and scoring an engine is known to reproduce."""

import inspect
from dataclasses import fields
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from guessgym_train.engine.base import Sampling, patched
from guessgym_train.engine.safety import is_replaced, without_adapter, wrapped

_SAMPLING = [field.name for field in fields(Sampling)]
# They change no reply, given the others.
_HARMLESS = """do_sample max_length pad_token_id bos_token_id decoder_start_token_id use_cache
disable_compile transformers_version""".split()  # noqa: SIM905
_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "offloaded", "offloaded_static")
_GENERATING = ("generate", "_sample", "_get_logits_processor", "prepare_inputs_for_generation")


def settings_obstacle(args: Any) -> str | None:
    """Of a `GRPOConfig`: what changes the model's pass once training has begun."""
    obstacles = {
        "the weights are sharded": is_sharded(args),
        "torch_compile is on": args.torch_compile,
        "cast_lm_head_to_fp32 is on": args.cast_lm_head_to_fp32,
        "NEFTune adds noise": args.neftune_noise_alpha,
        "use_liger_kernel replaces parts of the model": args.use_liger_kernel,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def is_sharded(args: Any) -> bool:
    engine = str(args.distributed_state.distributed_type).rpartition(".")[2]
    by_plugin = args.fsdp or args.deepspeed_plugin or args.parallelism_config
    return bool(by_plugin or engine in ("FSDP", "DEEPSPEED"))


def lacks_experts(model: Any) -> bool:
    """Tell whether it is a dense model of a family that may have experts, as Granite 4.0 is."""
    return getattr(model.config.get_text_config(), "num_local_experts", None) == 0


def sampling_of(model: Any, settings: GenerationConfig) -> Sampling | str:
    """What `model.generate` would do with `settings`, or why an engine cannot do it."""
    base = without_adapter(model)
    for holder, name in ((holder, name) for holder in (model, base) for name in _GENERATING):
        if is_replaced(getattr(holder, name)):
            return f"the model's {name} has been replaced"
    with patched(base, generation_config=model.generation_config):
        config, _ = base._prepare_generation_config(settings)
    usual = GenerationConfig._get_default_generation_params()
    for name, value in vars(config).items():
        known = name[0] == "_" or name in _SAMPLING or name in _HARMLESS
        known |= name == "cache_implementation" and value in _EXACT_CACHES
        if not known and value != usual.get(name) and (value or usual.get(name)):
            return f"the generation settings have {name}={value}"
    if not config.max_new_tokens or config.max_new_tokens < 0:
        return "max_completion_length is not set"
    if config.do_sample and not config.temperature > 0:
        return f"the temperature is {config.temperature}"
    stops = config.eos_token_id
    values = {name: getattr(config, name) for name in _SAMPLING}
    values["eos_token_id"] = [stops] if isinstance(stops, int) else list(stops or ())
    values["temperature"] = config.temperature if config.do_sample else 0.0
    return Sampling(**values)


def scoring_temperature(model: Any) -> float | str:
    """TRL builds it into each model that it scores, once. Or why there is none to go by."""
    for function in wrapped(without_adapter(model).forward):
        if getattr(getattr(function, "__code__", None), "co_name", "") == "_fused_forward":
            built_in = inspect.getclosurevars(function).nonlocals
            if built_in["cast_lm_head_to_fp32"] or is_replaced(built_in["original_forward"]):
                return "the model's forward pass has been replaced"
            return float(built_in["temperature"])
    return "the model lacks TRL's fused head"


def padding_obstacle(model: Any, prompt_mask: Tensor, completion_mask: Tensor) -> str | None:
    """A tree knows no padding, so it must not move a token or stand before a scored one."""
    before, scored = prompt_mask.bool(), completion_mask.bool()
    gaps = (before[:, :-1] & ~before[:, 1:]).any() or (~scored[:, :-1] & scored[:, 1:]).any()
    if gaps or not before.shape[1] or not before[:, -1].all():
        return "the attention mask has gaps"
    if not before.all() and not getattr(model.config.get_text_config(), "rope_parameters", None):
        return "TRL's left padding shifts this model's absolute positions"
    return None
