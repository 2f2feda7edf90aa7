"""Loading the model of a run, with its adapter and its engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from transformers import PreTrainedModel
from trl.trainer.utils import disable_dropout_in_model

from guessgym.errors import InputError
from guessgym_train.engine.base import Engine
from guessgym_train.engine.tree.quantization import quantize, unquantized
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

    if settings.quantize == "int8":
        quantize(model, settings.weights_dtype)

    cache_mb = min(settings.prefix_cache_mb, free_memory_mb(settings.device) / 2)
    return Policy(
        _engine(model, plan, cache_mb),
        plan.codec,
        skips_long_prompts=plan.game.origin.foreign,
        constrain=settings.constrain,
        reply_form=plan.game.reply_form,
    )


@contextmanager
def exact_policy(policy: Policy, plan: Plan) -> Iterator[Policy]:
    """Give the policy with its exact weights, on which every reported score is taken."""
    if plan.settings.quantize != "int8":
        yield policy
        return
    policy.engine.reset()
    with unquantized(policy.model):
        yield policy.with_engine(_engine(policy.model, plan, cache_mb=0))


def _engine(model: PeftModel, plan: Plan, cache_mb: float) -> Engine:
    settings = plan.settings
    obstacle = settings_obstacle(settings)
    if not settings.share_prefixes:
        obstacle = "--share_prefixes is false"
    drafts = drafts_for(plan.game, plan.codec)
    return choose_engine(model, drafts, settings.tree_token_budget, cache_mb, obstacle)


def _load_base(settings: Settings) -> PreTrainedModel:
    options: dict[str, Any] = {}
    if settings.attn_implementation:
        options["attn_implementation"] = settings.attn_implementation
    options |= settings.model_init_kwargs or {}
    options.pop("dtype", None)
    options["revision"] = settings.model_revision
    options["trust_remote_code"] = settings.trust_remote_code
    # In the type that they are stored in, weights stay on disk, and only their 8-bit copies load.
    dtype = "auto" if settings.quantize == "int8" else settings.weights_dtype
    return loading.load_model(settings.model_name_or_path, dtype, **options)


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
