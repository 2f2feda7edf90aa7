"""From a request to the plan of a run. All that can be refused is refused before a model loads."""

from dataclasses import dataclass
from pathlib import Path

from guessgym.demos import (
    Demo,
    demos_of_rows,
    read_demos,
    with_system_prompt_of_demos,
    without_held_back,
)
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.jobs.game import JobGame, open_job
from guessgym.loader import game_of, open_game
from guessgym.origin import Arguments
from guessgym.registry import find_task, parse_task_arguments, task_class
from guessgym.types import Case, ToolSchema
from guessgym_train.models import loading
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.policy import context_of
from guessgym_train.models.vision import codec_for, require_sight
from guessgym_train.recipe.imitation.demos import (
    needs_of,
    warn_of_untaught_reasoning,
    within_grammar,
)
from guessgym_train.recipe.practice.holding_back import TrainRows, hold_back, too_long
from guessgym_train.recipe.rules import find_rule
from guessgym_train.runs import migrations
from guessgym_train.runs.card import Card
from guessgym_train.runs.checkpoints import Checkpoint, choose_checkpoint
from guessgym_train.runs.record import RunRecord, RunRows
from guessgym_train.runs.recording import new_record
from guessgym_train.runs.reopening import warn_if_edited, what_changed
from guessgym_train.runs.rows import fingerprints, run_rows, trained_on, unseen_cases
from guessgym_train.settings.checks import remarks
from guessgym_train.settings.config import JOB_SETTINGS
from guessgym_train.settings.fitting import with_fitted_prompt
from guessgym_train.settings.request import Request
from guessgym_train.settings.settings import Settings
from guessgym_train.settings.situation import BaseModel, Situation
from guessgym_train.settings.sizing import require_memory
from guessgym_train.settings.sources import choose_settings


@dataclass(frozen=True)
class Plan:
    """All that a run is given. None of it changes while the run goes on."""

    settings: Settings
    remarks: list[str]  # On settings that do less than the user may think.
    game: Game
    codec: ChatCodec
    codec_with_schemas: ChatCodec | None  # The base model's own, if `codec` lists tools briefly.
    demos: list[Demo]
    train_rows: TrainRows
    held_out: list[Case]  # The eval cases that are scored.
    record: RunRecord
    rows: RunRows
    checkpoint: Checkpoint | None  # The run goes on from here.


def open_requested_game(request: Request, env: object = None) -> Game:
    """Open the game to train on: `env` if there is one, and else the job or env that is named."""

    def open_with(more: Arguments) -> Game:
        if env is not None:
            return game_of(env)
        if request["dataset"]:
            names = [name for name in (*JOB_SETTINGS, "reward_weights") if name in request]
            return open_job(request["dataset"], **{name: request[name] for name in names}, **more)
        return _open_env(request, more)

    if request.earlier:
        game = migrations.open_as_stored(request.earlier.read_run(), open_with, scored_texts=None)
    else:
        game = open_with({})
        if request["demos"]:
            game = with_system_prompt_of_demos(request["demos"], game, request["encoding"])
    if "max_turns" in request:
        game = game.with_turns(request["max_turns"], history=None)
    return game


def _open_env(request: Request, more: Arguments) -> Game:
    name = request["env_id"]
    arguments = {**parse_task_arguments(request["env_args"], "--env_args"), **more}
    eval_arguments = parse_task_arguments(request["eval_env_args"], "--eval_env_args")
    if find_task(name) and not request.earlier:  # A resumed run's arguments include these.
        arguments = {**task_class(name).training_defaults(arguments), **arguments}
    game = open_game(name, arguments, eval_arguments)
    return with_fitted_prompt(game) if request["fit_to_data"] else game


def prepare(request: Request, game: Game) -> Plan:
    """Choose the settings, the rows and the demos of a run on `game`."""
    if not game.size("train"):
        raise InputError("The train split has no examples.")
    checkpoint = None
    if request.earlier:
        _require_same_data(request, game)
        checkpoint = choose_checkpoint(
            request.earlier, Path(str(request["resume_from_checkpoint"]))
        )

    base = BaseModel.of(request, game)
    model_config = loading.load_config(base.name, **base.hub_options)
    require_sight(model_config, game)
    codec = _codec(request, game, base, checkpoint)
    demos = demos_of_rows(game)
    if request["demos"]:
        demos += read_demos(request["demos"], game, request["encoding"])
    demos = within_grammar(demos, game)
    warn_of_untaught_reasoning(demos, codec)

    situation = Situation(request, game, base, model_config, codec, needs_of(demos, game, codec))
    settings = choose_settings(situation)
    find_rule(settings.objective)
    require_memory(settings, situation)
    game = game.with_turns(settings.max_turns, settings.history)
    codec_with_schemas = None
    if settings.tool_prompt == "short":
        codec.list_tools_briefly()
        if not settings.init_adapter:
            codec_with_schemas = _codec(request, game, base, checkpoint=None)

    seen_before = _seen_before(request, settings)
    skipped = too_long(game, codec, settings.max_completion_length, context_of(model_config))
    train_rows = _train_rows(request, settings, game, seen_before, skipped)
    held_back = fingerprints(game.example("train", each) for each in train_rows.held_back)
    demos = without_held_back(demos, held_back)

    in_demos = {each for demo in demos for each in demo.fingerprints}
    rows = run_rows(game, train_rows.practice, train_rows.held_back, seen_before | in_demos)
    if request.earlier:  # It may have had other demos.
        seen = {*rows.trained_on, *trained_on(request.earlier.path, settings.trust)}
        rows = rows.model_copy(update={"trained_on": sorted(seen - held_back)})

    return Plan(
        settings=settings,
        remarks=remarks(settings, situation),
        game=game,
        codec=codec,
        codec_with_schemas=codec_with_schemas,
        demos=demos,
        train_rows=train_rows,
        held_out=unseen_cases(game, set(rows.trained_on), settings.max_eval_examples),
        record=_record(request, settings, game),
        rows=rows,
        checkpoint=checkpoint,
    )


def _require_same_data(request: Request, game: Game) -> None:
    assert request.earlier
    record = request.earlier.read_run()
    warn_if_edited(record, game)
    if record.data_hash != game.data_hash():
        raise InputError(
            f"{request.earlier.path} was trained on other data "
            f"({what_changed(request.earlier, game)}). "
            "To go on with this data, start a new run with --init_adapter."
        )


def _codec(
    request: Request, game: Game, base: BaseModel, checkpoint: Checkpoint | None
) -> ChatCodec:
    """Load the tokenizer. An adapter keeps the one that it learned with, and its chat template."""
    adapter = checkpoint.path if checkpoint else request["init_adapter"]
    if adapter and Path(adapter, "tokenizer_config.json").exists():
        tokenizer = loading.load_tokenizer(str(adapter), trust_remote_code=base.trust_remote_code)
    else:
        tokenizer = loading.load_tokenizer(base.name, **base.hub_options)
        card = Card.of(base.name)
        if card and card.chat_template:  # The base is an export, which may have a prompt built in.
            tokenizer.chat_template = card.chat_template

    written = request.for_game("chat_template_kwargs", game)
    options = parse_task_arguments(written, "--chat_template_kwargs")
    config = loading.load_config(base.name, **base.hub_options)
    codec = codec_for(base.name, config, tokenizer, options, **base.hub_options)
    if not adapter:
        codec.adopt_end_of_turn()
        tools = _all_tools(game)
        if tools:
            codec.tool_format.suit(tools)
    return codec


def _all_tools(game: Game) -> list[ToolSchema]:
    """Return the schemas of the game's tools, and of those that a job's rows bring."""
    if game.tools or not isinstance(game, JobGame):
        return list(game.tools)
    return [schema for example in game.rows.train for schema in game.tools_of(example)]


def _seen_before(request: Request, settings: Settings) -> frozenset[str]:
    """Return the fingerprints of what the first adapter and the base model were trained on."""
    seen = trained_on(settings.model_name_or_path)
    if settings.init_adapter:
        seen |= trained_on(settings.init_adapter, settings.trust)
    return seen


def _train_rows(
    request: Request, settings: Settings, game: Game, seen: frozenset[str], skipped: set[Case]
) -> TrainRows:
    """Divide train into rows to practise, to validate on and to calibrate on."""
    stored = None
    if request.earlier:
        stored = migrations.stored_held_back(request.earlier.read_run(), game)
    if stored:
        validation, calibration = stored
    else:
        validation = hold_back(game, settings.validation_size, "--validation_size", [], seen)
        calibration = hold_back(
            game, settings.calibration_size, "--calibration_size", validation, seen
        )

    left_out = {*validation, *calibration}
    left_out.update(case.position for case in skipped if case.split == "train")
    practice = [position for position in range(game.size("train")) if position not in left_out]
    return TrainRows(practice, validation, calibration)


def _record(request: Request, settings: Settings, game: Game) -> RunRecord:
    """Return the run's record. A resumed run stays the same run, with the same reasons."""
    sources = {name: choice.source for name, choice in settings.choices.items()}
    record = new_record(game, settings.to_store(), sources)
    if not request.earlier:
        return record
    before = request.earlier.read_run()
    unchanged = {name: why for name, why in before.sources.items() if not request.gives_now(name)}
    return record.model_copy(
        update={
            "id": before.id,
            "sources": sources | unchanged,
            "base_fingerprint": before.base_fingerprint,
            "earlier_release": before.earlier_release,
        }
    )
