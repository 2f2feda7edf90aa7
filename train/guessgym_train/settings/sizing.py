"""The settings that follow from the size of the model, and whether the run fits in memory."""

import math

import psutil
import torch

from guessgym.errors import InputError
from guessgym_train.engine.tree.kernels.int8 import has_fast_int8
from guessgym_train.grpo.obstacles import is_sharded, settings_obstacle
from guessgym_train.models.hardware import free_memory_mb
from guessgym_train.models.loading import sees
from guessgym_train.models.size import estimated_memory_mb, is_fused, parameter_count
from guessgym_train.settings.config import DEFAULTS
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.settings import Settings
from guessgym_train.settings.situation import Situation

_TUNED_FOR = 135e6  # The defaults and the presets were tuned on a model with so many weights.
_SMALL = 400e6  # Up to so many weights, the batch and the caches can stay as they are.
_LEAST_FOR_INT8 = 350e6  # Smaller matmuls gain too little.
_FEWEST_PROMPTS = 4
_FEWEST_TOKENS = 512


def model_size(draft: Draft, situation: Situation) -> None:
    """A larger model gets a lower learning rate, and a much larger one smaller batches too."""
    name = situation.base.name
    request = situation.request
    # A task or a preset that brings its own model also brings the settings that suit that one.
    usual = situation.game.training.settings.get("model_name_or_path")
    if name in (usual, DEFAULTS["model_name_or_path"]) or "model_name_or_path" in request.preset:
        return

    text_config = situation.model_config.get_text_config()
    weights = parameter_count(text_config, trust_remote_code=situation.base.trust_remote_code)
    because = f"the model has {weights / 1e6:,.0f}M weights"
    if weights > _TUNED_FOR:
        rate = draft["learning_rate"] * _TUNED_FOR / weights
        draft.choose({"learning_rate": float(f"{rate:.2g}")}, because)
    if weights > _SMALL:
        share = math.sqrt(_SMALL / weights)
        prompts = draft["prompts_per_step"]
        smaller = {
            "prompts_per_step": min(max(round(prompts * share), _FEWEST_PROMPTS), prompts),
            "tree_token_budget": max(round(draft["tree_token_budget"] * share), _FEWEST_TOKENS),
            "prefix_cache_mb": round(draft["prefix_cache_mb"] * share),
        }
        draft.choose(smaller, because)


def gains_by_int8(settings: Settings, situation: Situation) -> bool:
    """Tell whether the run is like those that were measured to be faster with 8-bit weights.

    That is a dense model of some size, on a CPU that has fast int8 and no bf16.
    """
    if settings.dtype != "auto" or settings.weights_dtype != torch.float32:
        return False
    if not has_fast_int8(settings.device) or settings.use_vllm or settings_obstacle(settings):
        return False
    config = situation.model_config
    trust = settings.trust_remote_code
    if sees(config) or parameter_count(config, trust_remote_code=trust) < _LEAST_FOR_INT8:
        return False
    return settings.share_prefixes and is_fused(config, trust_remote_code=trust)


def require_memory(settings: Settings, situation: Situation) -> None:
    """Refuse a run that cannot fit, before its model is downloaded or loaded."""
    if is_sharded(settings):
        return
    needed_mb = estimated_memory_mb(
        situation.model_config,
        settings.weights_dtype,
        quantized=settings.quantize == "int8",
        lora_layers=settings.lora_layers,
        lora_r=settings.lora_r,
        tree_token_budget=settings.tree_token_budget,
        prefix_cache_mb=0,  # The cache takes only what is left.
        trust_remote_code=settings.trust_remote_code,
    )
    # The estimate includes the program itself, which is already in memory.
    free_mb = free_memory_mb(settings.device) + psutil.Process().memory_info().rss / 2**20
    if needed_mb <= free_mb:
        return

    remedies = ["a lower --lora_layers or --tree_token_budget", "a smaller model"]
    if settings.weights_dtype.itemsize > 2:
        remedies.insert(0, "--dtype bfloat16")
    if settings.quantize != "int8" and settings.use_cpu:
        remedies.insert(0, "--quantize int8")
    raise InputError(
        f"Training {settings.model_name_or_path} needs about {needed_mb / 1024:.1f} GB, and "
        f"{free_mb / 1024:.1f} GB is free. Try {', '.join(remedies[:-1])}, or {remedies[-1]}."
    )
