"""From what the user gave to a game, a codec and a policy. Checks come before the model."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from trl.trainer.utils import disable_dropout_in_model

from guessgym.episode import openings
from guessgym.errors import InputError, warn
from guessgym.game import Game
from guessgym.jobs.game import open_job
from guessgym.loader import game_of, open_game
from guessgym.registry import find_task, parse_task_arguments, task_class
from guessgym.task import SPLITS
from guessgym.types import Case
from guessgym_train.config import JOB_SETTINGS, TrainConfig
from guessgym_train.models import loading
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.hardware import best_dtype, free_memory_mb
from guessgym_train.models.policy import (
    Policy,
    check_fits,
    choose_engine,
    context_of,
    drafts_for,
)
from guessgym_train.models.vision import codec_for, connect_vision, require_sight

NO_MUON = (
    "Muon needs whole matrices, which sharding or this adapter does not give. "
    "Pass --use_muon false and a --learning_rate near 1e-4."
)
_PROMPTS_CHECKED = 200  # the longest of each split


@dataclass(frozen=True)
class ModelSettings:
    model_name_or_path: str
    model_revision: str | None
    trust_remote_code: bool
    model_init_kwargs: dict[str, Any] | None
    dtype: str
    device: torch.device
    attn_implementation: str | None
    init_adapter: str | None
    lora_r: int
    lora_alpha: int
    lora_target_modules: list[str] | None
    lora_layers: int
    seed: int
    disable_dropout: bool
    use_muon: bool
    obstacle: str | None  # to the prefix tree, among the settings
    tree_token_budget: int
    prefix_cache_mb: int


def make_game(config: TrainConfig, env: Any = None) -> Game:
    if env is not None:
        game = game_of(env)
    elif config.dataset:
        named = {name: getattr(config, name) for name in JOB_SETTINGS}
        game = open_job(config.dataset, reward_weights=config.reward_weights, **named)
    else:
        given, name = config.task_arguments, config.env_id
        added = task_class(name).training_defaults(given) if find_task(name) else {}
        game = open_game(name, {**added, **given}, config.eval_arguments)
    max_turns = config.given.get("max_turns") or game.training.settings.get("max_turns")
    return game.with_turns(max_turns, config.given.get("history"))


def base_model(values: Mapping[str, Any], named: bool) -> dict[str, Any]:
    """The model's and the first adapter's names, valid from any folder."""
    name, revision = values["model_name_or_path"], values["model_revision"]
    if adapter := values["init_adapter"]:
        base = loading.adapter_base(adapter)
        if not named or name == TrainConfig.model_name_or_path:
            name, revision = base
    if Path(name, "adapter_config.json").exists():
        raise InputError(f"{name} is an adapter. Pass it as --init_adapter.")
    return {
        "model_name_or_path": str(Path(name).resolve()) if Path(name).is_dir() else name,
        "model_revision": revision,
        "init_adapter": adapter and str(Path(adapter).resolve()),
    }


def make_codec(values: Mapping[str, Any], game: Game, checkpoint: Path | None) -> ChatCodec:
    """A resumed run keeps the tokenizer and the template that it began with."""
    name, hub = values["model_name_or_path"], _hub_options(values)
    require_sight(shape := loading.load_config(name, **hub), game)
    if checkpoint and (checkpoint / "tokenizer_config.json").exists():
        tokenizer = loading.load_tokenizer(str(checkpoint))
    else:
        tokenizer = loading.load_tokenizer(name, **hub)
    options = parse_task_arguments(values["chat_template_kwargs"], "--chat_template_kwargs")
    return codec_for(name, shape, tokenizer, options, **hub)


def make_policy(settings: ModelSettings, game: Game, codec: ChatCodec) -> Policy:
    device, attention = settings.device, settings.attn_implementation
    dtype = best_dtype(device) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    options |= {**(settings.model_init_kwargs or {}), **_hub_options(vars(settings))}
    model = loading.load_model(settings.model_name_or_path, options.pop("dtype", dtype), **options)
    loading.fit_padding(codec.tokenizer, model)
    torch.manual_seed(settings.seed)
    if settings.init_adapter:
        model = loading.load_adapter(model, settings.init_adapter, is_trainable=True)
    else:
        shape = settings.lora_r, settings.lora_alpha, settings.lora_target_modules
        model = loading.add_adapter(model, *shape, settings.lora_layers, settings.model_revision)
    connect_vision(codec, model.to(device).train(), game)
    if settings.disable_dropout:
        disable_dropout_in_model(model)
    if settings.use_muon and any(p.ndim != 2 for p in model.parameters() if p.requires_grad):
        raise InputError(NO_MUON)
    drafts = drafts_for(game, codec)
    cache_mb = min(settings.prefix_cache_mb, free_memory_mb(device) / 2)
    engine = choose_engine(model, drafts, settings.tree_token_budget, cache_mb, settings.obstacle)
    return Policy(engine, codec, game.origin.foreign)


def rows_that_fit(
    settings: ModelSettings, game: Game, codec: ChatCodec, reply: Any, rows: list[int]
) -> list[int]:
    """Of `rows` in train. Too long a prompt is refused, unless a few of someone else's are."""
    shape = loading.load_config(settings.model_name_or_path, **_hub_options(vars(settings)))
    context = context_of(shape)
    skipped = {case for split in SPLITS for case in _too_long(game, split, codec, reply, context)}
    if skipped:
        warn(f"{len(skipped)} prompts are too long for the model, and are left out.")
    return [row for row in rows if Case("train", row) not in skipped]


def _too_long(
    game: Game, split: str, codec: ChatCodec, reply: int, context: int | None
) -> Iterator[Case]:
    """Texts are tried from the longest down, until several have fitted."""
    size, fitted = game.size(split), 0
    enough = _PROMPTS_CHECKED if game.has_examples and not game.shows_photos else 8
    longest = heapq.nlargest(
        size if game.origin.foreign else enough,
        range(size),
        key=lambda position: len(game.example(split, position).text.encode(errors="replace")),
    )
    for count, position in enumerate(longest, 1):
        [episode] = openings(game, [Case(split, position)])
        name = episode.example.where or episode.example.id
        prompt = codec.prompt(episode.messages, episode.tools)
        try:
            check_fits(name, prompt, reply, context, "--max_completion_length")
        except InputError:
            if not game.origin.foreign or count > size / 2:
                raise
            yield episode.case
        else:
            if (fitted := fitted + 1) == enough:
                return


def _hub_options(values: Mapping[str, Any]) -> dict[str, Any]:
    return {"revision": values["model_revision"], "trust_remote_code": values["trust_remote_code"]}
