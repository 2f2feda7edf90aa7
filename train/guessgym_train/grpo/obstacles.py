"""What of TRL's own sampling and scoring an engine is known to reproduce.

An obstacle is the reason why it cannot, as a clause for a warning. The obstacles that lie in the
model itself are in `engine/safety.py`.
"""

import inspect
from dataclasses import fields

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from trl import GRPOConfig

from guessgym_train.engine.base import Sampling, patched
from guessgym_train.engine.safety import is_replaced, without_adapter, wrapped

_SAMPLING_SETTINGS = [field.name for field in fields(Sampling)]
# These change no reply, given the others.
_HARMLESS_SETTINGS = (
    *("do_sample", "max_length", "pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("use_cache", "disable_compile", "transformers_version"),
)
_EXACT_CACHES = (None, "dynamic", "static", "hybrid", "offloaded", "offloaded_static")
_GENERATING = ("generate", "_sample", "_get_logits_processor", "prepare_inputs_for_generation")

BALANCING_LOSS = "the experts' balancing loss is on (router_aux_loss_coef)"
IMAGES = "the prompts hold images"


def settings_obstacle(args: GRPOConfig) -> str | None:
    """Return a setting for which a run needs the plain engine, if there is one."""
    if args.router_aux_loss_coef:
        return BALANCING_LOSS
    return changed_pass_obstacle(args)


def changed_pass_obstacle(args: GRPOConfig) -> str | None:
    """Return a setting that changes the model's pass once training has begun, if there is one."""
    if is_sharded(args):
        return "the weights are sharded"
    if args.torch_compile:
        return "torch_compile is on"
    if args.cast_lm_head_to_fp32:
        return "cast_lm_head_to_fp32 is on"
    if args.neftune_noise_alpha:
        return "NEFTune adds noise"
    if args.use_liger_kernel:
        return "use_liger_kernel replaces parts of the model"
    return None


def is_sharded(args: GRPOConfig) -> bool:
    """Tell whether each process holds only a part of the weights."""
    if args.fsdp or args.deepspeed_plugin or args.parallelism_config:
        return True
    launcher = str(args.distributed_state.distributed_type).rpartition(".")[2]
    return launcher in ("FSDP", "DEEPSPEED")


def lacks_experts(model: PreTrainedModel) -> bool:
    """Tell whether it is a dense model of a family that may have experts, as Granite 4.0 is."""
    return getattr(model.config.get_text_config(), "num_local_experts", None) == 0


def sampling_of(model: PreTrainedModel, settings: GenerationConfig) -> Sampling | str:
    """Return what `model.generate` would do with `settings`, or why an engine cannot do it."""
    base = without_adapter(model)
    for holder in (model, base):
        for name in _GENERATING:
            if is_replaced(getattr(holder, name)):
                return f"the model's {name} has been replaced"
    with patched(base, generation_config=model.generation_config):
        config, _ = base._prepare_generation_config(settings)
    obstacle = _generation_obstacle(config)
    if obstacle:
        return obstacle
    values = {name: getattr(config, name) for name in _SAMPLING_SETTINGS}
    stops = config.eos_token_id
    values["eos_token_id"] = [stops] if isinstance(stops, int) else list(stops or ())
    values["temperature"] = config.temperature if config.do_sample else 0.0
    return Sampling(**values)


def _generation_obstacle(config: GenerationConfig) -> str | None:
    defaults = GenerationConfig._get_default_generation_params()
    for name, value in vars(config).items():
        if name.startswith("_") or name in _SAMPLING_SETTINGS or name in _HARMLESS_SETTINGS:
            continue
        if name == "cache_implementation" and value in _EXACT_CACHES:
            continue
        # None, 0, False and an empty list all mean that a setting is off.
        if (value or None) != (defaults.get(name) or None):
            return f"the generation settings have {name}={value}"
    if not config.max_new_tokens or config.max_new_tokens < 0:
        return "max_completion_length is not set"
    if config.do_sample and not config.temperature > 0:
        return f"the temperature is {config.temperature}"
    return None


def scoring_temperature(model: PreTrainedModel) -> float | str:
    """Return the temperature that TRL has built into the model's head, or why there is none."""
    for function in wrapped(without_adapter(model).forward):
        if inspect.isfunction(function) and function.__code__.co_name == "_fused_forward":
            built_in = inspect.getclosurevars(function).nonlocals
            if built_in["cast_lm_head_to_fp32"] or is_replaced(built_in["original_forward"]):
                return "the model's forward pass has been replaced"
            return float(built_in["temperature"])
    return "the model lacks TRL's fused head"


def padding_obstacle(
    model: PreTrainedModel, prompt_mask: Tensor, completion_mask: Tensor
) -> str | None:
    """Return how TRL's padding changes a scored token, if it does. A tree has no padding."""
    in_prompt = prompt_mask.bool()
    in_completion = completion_mask.bool()
    padding_after_prompt_token = (in_prompt[:, :-1] & ~in_prompt[:, 1:]).any()
    padding_before_reply_token = (~in_completion[:, :-1] & in_completion[:, 1:]).any()
    has_empty_prompt = not in_prompt.any(dim=1).all()
    if padding_after_prompt_token or padding_before_reply_token or has_empty_prompt:
        return "the attention mask has gaps"
    if in_prompt.all():
        return None
    config = model.config.get_text_config()
    if not getattr(config, "rope_parameters", None):
        return "TRL's left padding shifts this model's absolute positions"
    if getattr(config, "conv_bias", False):
        return "TRL's left padding reaches this model's convolutions through their bias"
    return None
