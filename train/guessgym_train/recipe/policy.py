"""Loading the model of a run, with its adapter and its engine."""

from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel
from trl.trainer.utils import disable_dropout_in_model

from guessgym.errors import InputError
from guessgym_train.grpo.obstacles import settings_obstacle
from guessgym_train.models import loading
from guessgym_train.models.hardware import free_memory_mb
from guessgym_train.models.policy import Policy, choose_engine, drafts_for
from guessgym_train.models.vision import connect_vision
from guessgym_train.recipe.preparation import Plan
from guessgym_train.runs.card import Card
from guessgym_train.settings.checks import NO_MUON
from guessgym_train.settings.settings import Settings


def make_policy(plan: Plan) -> Policy:
    """Return the policy that the run trains."""
    settings = plan.settings
    base = _load_base(settings)
    loading.fit_padding(plan.codec.tokenizer, base)
    if plan.checkpoint:
        loading.require_same_base(base, plan.record.base_fingerprint, str(plan.checkpoint.path))

    model = _with_adapter(base, settings).to(settings.device).train()
    connect_vision(plan.codec, model, plan.game)
    if settings.disable_dropout:
        disable_dropout_in_model(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if settings.use_muon and any(weight.ndim != 2 for weight in trained):
        raise InputError(NO_MUON)

    obstacle = settings_obstacle(settings)
    if not settings.share_prefixes:
        obstacle = "--share_prefixes is false"
    cache_mb = min(settings.prefix_cache_mb, free_memory_mb(settings.device) / 2)
    drafts = drafts_for(plan.game, plan.codec)
    engine = choose_engine(model, drafts, settings.tree_token_budget, cache_mb, obstacle)
    return Policy(engine, plan.codec, plan.game.origin.foreign)


def _load_base(settings: Settings) -> PreTrainedModel:
    options: dict[str, Any] = {}
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    options |= settings.model_init_kwargs or {}
    options.pop("dtype", None)
    options["revision"] = settings.model_revision
    options["trust_remote_code"] = settings.trust_remote_code
    return loading.load_model(settings.model_name_or_path, settings.weights_dtype, **options)


def _with_adapter(base: PreTrainedModel, settings: Settings) -> PeftModel:
    """Return the model with the first adapter, or else with a new one."""
    torch.manual_seed(settings.seed)
    if not settings.init_adapter:
        return loading.add_adapter(
            base,
            settings.lora_r,
            settings.lora_alpha,
            settings.lora_target_modules,
            settings.lora_layers,
            settings.model_revision,
        )
    card = Card.of(settings.init_adapter)
    own_base, _ = loading.adapter_base(settings.init_adapter)
    if card and own_base == settings.model_name_or_path:  # Else the user chose another on purpose.
        loading.require_same_base(base, card.base_fingerprint, settings.init_adapter)
    return loading.load_adapter(base, settings.init_adapter, is_trainable=True)
