"""From settings to a checked environment and a policy. All checks come before any model loads."""

from pathlib import Path
from typing import Any

import gymnasium
import torch
from peft import PeftModel
from trl.trainer.utils import disable_dropout_in_model

from guessgym.env import GuessEnv
from guessgym.errors import InputError
from guessgym.registry import gymnasium_id, task_class
from guessgym.rollouts import Env, messages_at, task_of
from guessgym.task import SPLITS
from guessgym_train import loading
from guessgym_train.config import TrainConfig
from guessgym_train.hardware import best_dtype
from guessgym_train.lean_lora import use_lean_lora
from guessgym_train.policy import ChatCodec, Policy, check_fits, try_tree
from guessgym_train.trainer import is_sharded, tree_obstacle
from guessgym_train.tree.frozen import cache_frozen_layers

_SPARE_REPLY_TOKENS = 4


def make_env(config: TrainConfig) -> Env:
    given = config.task_arguments
    arguments = {**task_class(config.env_id).training_defaults(given), **given}
    task_class(config.env_id).parse_arguments(arguments)
    if config.env_id == gymnasium_id(config.env_id):
        return gymnasium.make(config.env_id, disable_env_checker=True, **arguments)
    return GuessEnv(config.env_id, **arguments)


def make_codec(config: TrainConfig, env: Env) -> ChatCodec:
    """The tokenizer, once every prompt is known to fit the model."""
    if config.init_adapter:
        base, revision = loading.adapter_base(config.init_adapter)
        if config.model_name_or_path == TrainConfig.model_name_or_path:
            config.model_name_or_path, config.model_revision = base, revision
    name, task = config.model_name_or_path, task_of(env)
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter. Pass it as --init_adapter.")
    context = loading.context_length(name, **_hub_options(config))
    codec = ChatCodec(
        loading.load_tokenizer(name, **_hub_options(config)), config.chat_template_kwargs
    )
    if config.max_completion_length is None:
        longest = max(map(len, codec.likely_replies(task)))
        config.max_completion_length = longest + _SPARE_REPLY_TOKENS
    for split in SPLITS:
        for index, example in enumerate(task.examples(split)):
            check_fits(
                example.where or example.id,
                codec.prompt(messages_at(env, split, index)),
                config.max_completion_length,
                context,
                "--max_completion_length",
            )
    return codec


def make_policy(config: TrainConfig, env: Env, codec: ChatCodec) -> Policy:
    dtype = best_dtype(config.device) if config.dtype == "auto" else getattr(torch, config.dtype)
    attention = config.attn_implementation
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    options |= {**(config.model_init_kwargs or {}), **_hub_options(config)}
    config.model_init_kwargs = None
    model = loading.load_model(config.model_name_or_path, options.pop("dtype", dtype), **options)
    model.to(config.device)
    on_tree = config.share_prefixes and try_tree(model, tree_obstacle(config, model))
    torch.manual_seed(config.seed)
    model = _with_adapter(model, config)
    if config.disable_dropout:
        disable_dropout_in_model(model)
    if on_tree:
        use_lean_lora(model)
        cache_frozen_layers(model, config.prefix_cache_mb)
    else:
        config.use_micro_batches()
    all_matrices = all(p.ndim == 2 for p in model.parameters() if p.requires_grad)
    if config.use_muon and (is_sharded(config) or not all_matrices):
        raise InputError(
            "Muon needs whole matrices, which sharding or this adapter does not give. "
            "Pass --use_muon false and a --learning_rate near 1e-4."
        )
    if config.keep_best and is_sharded(config):
        raise InputError("--keep_best cannot save sharded weights.")
    likely = codec.likely_replies(task_of(env))
    return Policy(model, codec, on_tree, likely, config.tree_token_budget)


def _with_adapter(model: Any, config: TrainConfig) -> Any:
    if not config.init_adapter:
        return loading.add_adapter(
            model,
            config.lora_r,
            config.lora_alpha,
            config.lora_target_modules,
            config.lora_layers,
            config.model_revision,
        )
    try:
        return PeftModel.from_pretrained(model, config.init_adapter, is_trainable=True)
    except (RuntimeError, ValueError) as error:
        cause = " ".join(str(error).split()[:30])
        raise InputError(
            f"{config.init_adapter} does not fit {config.model_name_or_path}: {cause}"
        ) from None


def _hub_options(config: TrainConfig) -> dict[str, Any]:
    return {"revision": config.model_revision, "trust_remote_code": config.trust_remote_code}
