"""A run's settings, resolved once for its game. Each part of the run gets its own piece.

The table of defaults gives way to what suits the game, that to what follows from its data and
model, and that to what the user gave.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from guessgym.demos import read_demos
from guessgym.episode import openings
from guessgym.errors import InputError, unknown, warn
from guessgym.game import Game
from guessgym.terminal import note
from guessgym.types import Case
from guessgym_train.config import JOB_SETTINGS, WITH_LEGAL_REPLIES, TrainConfig, defaults
from guessgym_train.engine.base import Tokens
from guessgym_train.grpo.obstacles import is_sharded, settings_obstacle
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.policy import likely_replies
from guessgym_train.recipe import preparation
from guessgym_train.recipe.collector import CollectorSettings
from guessgym_train.recipe.fitting import fit_to_data
from guessgym_train.recipe.imitation import WorkedExamples
from guessgym_train.recipe.pacing import seeds_a_step
from guessgym_train.recipe.recorder import RecorderSettings
from guessgym_train.recipe.rules import RuleSettings, objectives
from guessgym_train.recipe.schedule import ScheduleSettings, hold_back
from guessgym_train.runs.checkpoints import STEPS

T = TypeVar("T")

_SPARE_REPLY_TOKENS = 4
_TOKENS_OF_A_TURN, _TOKENS_OF_A_JOB = 32, 64  # where nothing shows how long a reply is
_GOLD_REPLIES_READ = 2000
_UNDISTRACTED = 0.4  # of GRPO's cases


@dataclass(frozen=True)
class Settings:
    config: TrainConfig  # for TRL, and for the run's record
    steps: Mapping[str, int]  # of each stage
    practice: list[int]  # positions in train, as are the next two
    validation: list[int]
    calibration: list[int]
    demos: WorkedExamples
    model: preparation.ModelSettings
    schedule: ScheduleSettings
    collector: CollectorSettings
    recorder: RecorderSettings


def resolve(
    asked: TrainConfig, game: Game, checkpoint: Path | None = None
) -> tuple[Settings, ChatCodec]:
    """With the codec, which some of them depend on."""
    given = asked.given | {"env_id": game.name, "hub_token": None}
    values = defaults(game.training.for_labels) | dict(game.training.settings)
    [first] = openings(game, [Case("train", 0)]) if game.size("train") else [None]
    if lists_moves := bool(first and first.legal):
        values |= WITH_LEGAL_REPLIES
    history = given.get("history") or game.history or ("last" if lists_moves else "all")
    if given.get("init_adapter") or given.get("demos"):  # random replies would undo their work
        values["format_warmup_steps"] = 0
    values |= given | {"history": history, "max_turns": game.max_turns}
    if values["dataset"]:  # as they hold from any folder
        values |= {name: game.origin.arguments.get(name) for name in ("dataset", *JOB_SETTINGS)}
    if values["demos"]:
        values["demos"] = str(Path(values["demos"]).expanduser().resolve())
    values |= preparation.base_model(values, "model_name_or_path" in given)
    codec = preparation.make_codec(values, game, checkpoint)
    if values["fit_to_data"]:
        values |= fit_to_data(game, codec, values, given, quiet=asked.process_index > 0)
    _check_game(values, game)
    if values["objective"] == "credit" and not lists_moves:
        raise InputError('--objective credit needs an env that lists its info["legal_replies"].')
    if values["use_vllm"] and lists_moves:
        raise InputError("vLLM cannot sample among an env's legal replies. Leave --use_vllm out.")
    if lists_moves and "prompts_per_step" not in given:
        values["prompts_per_step"] = seeds_a_step(game, codec, values["num_generations"])
    rows = list(range(game.size("train")))
    rows, validation = hold_back(game, rows, values["validation_size"], "--validation_size")
    rows, calibration = hold_back(game, rows, values["calibration_size"], "--calibration_size")
    shown = (
        read_demos(values["demos"], game, [*validation, *calibration]) if values["demos"] else []
    )
    demos = WorkedExamples(shown, game, codec)
    values |= _left_open(values, given, game, codec, demos)
    if is_sharded(asked) and not {"per_device_train_batch_size", "gradient_accumulation_steps"} & {
        *given
    }:
        values["gradient_accumulation_steps"] = -(-values["prompts_per_step"] // asked.world_size)
    config = TrainConfig(**values)
    if config.max_steps < 0:
        batches = config.num_train_epochs * len(rows) / config.prompts_per_generation
        steps = math.ceil(batches * config.steps_between_generations)
        config.max_steps = config.settings["max_steps"] = steps
    _check_launch(config, game)

    def piece(kind: type[T], **own: Any) -> T:
        names = (field.name for field in fields(kind))  # type: ignore[arg-type]
        return kind(**{name: own[name] if name in own else getattr(config, name) for name in names})

    obstacle = settings_obstacle(config) if config.share_prefixes else "--share_prefixes is false"
    model = piece(preparation.ModelSettings, obstacle=obstacle)
    rows = preparation.rows_that_fit(model, game, codec, config.max_completion_length, rows)
    collector = piece(CollectorSettings, rule=piece(RuleSettings))
    cases = config.max_steps / config.steps_between_generations * config.prompts_per_generation
    schedule = piece(ScheduleSettings, undistracted=int(_UNDISTRACTED * cases))
    pieces = model, schedule, collector, piece(RecorderSettings)
    stages = {stage: getattr(config, name) for stage, name in STEPS.items()}
    return Settings(config, stages, rows, validation, calibration, demos, *pieces), codec


def _left_open(
    values: Mapping[str, Any],
    given: Mapping[str, Any],
    game: Game,
    codec: ChatCodec,
    demos: WorkedExamples,
) -> dict[str, Any]:
    likely, decided = likely_replies(game, codec), dict[str, Any]()
    if not values["max_completion_length"]:
        shown = [reply for demo in demos.turns for _, reply in demo]
        decided["max_completion_length"] = _reply_limit(game, codec, likely, shown)
    elif values["sample_candidates"] and "sample_candidates" not in given:
        bare = len(game.choices.answers) > 1 and not values["use_vllm"]
        if bare and values["max_completion_length"] > max(map(len, likely)) + _SPARE_REPLY_TOKENS:
            note(
                "Training samples only bare answers, whatever --max_completion_length allows. "
                "To let the model reason, add --sample_candidates false."
            )
    if (
        demos.turns and game.tools and "max_turns" not in given
    ):  # a model that errs tends to go on erring
        decided["max_turns"] = max(map(len, demos.turns)) + 1
    if values["demo_steps"] is None:
        decided["demo_steps"] = demos.steps()
    if not values["objective"]:
        among_labels = values["sample_candidates"] and len(game.choices.candidates) > 1
        advantages = values["negative_advantages"] or values["scale_rewards"] != "success"
        plain = advantages or values["use_vllm"] or not among_labels
        decided["objective"] = "advantage" if plain else "likelihood"
    if values["format_warmup_steps"] and not likely:
        note("The environment offers no random valid replies, so there is no warm-up.")
        decided["format_warmup_steps"] = 0
    if str(given.get("eval_strategy", "steps")).lower().rpartition(".")[2] == "epoch":
        warn("--eval_strategy has no effect: --eval_steps sets when the policy is evaluated.")
    elif given.get("eval_strategy") == "no" and "eval_steps" not in given:
        decided["eval_steps"] = 0
    return decided


def _reply_limit(game: Game, codec: ChatCodec, likely: list[Tokens], shown: list[Tokens]) -> int:
    rows = range(min(game.size("train"), _GOLD_REPLIES_READ) * bool(game.labels))
    examples = (game.example("train", row) for row in rows if not game.choices.answers)
    gold_reply = game.labels.gold_reply if game.labels else str
    gold = [codec.reply(gold_reply(example)) for example in examples if example.answer]
    longest = max(map(len, likely + gold + shown), default=0)
    if likely:
        return longest + _SPARE_REPLY_TOKENS
    if game.judge and not shown:  # nothing shows the form, and an answer may be a part of it
        return max(2 * longest, _TOKENS_OF_A_JOB)
    return max(longest * 3 // 2, _TOKENS_OF_A_TURN)  # other values may take more tokens


def _check_game(values: Mapping[str, Any], game: Game) -> None:
    if values["objective"] not in (None, *objectives()):
        raise unknown("--objective", str(values["objective"]), objectives())
    if values["supervised_steps"] and not game.labels:
        raise InputError("--supervised_steps needs labels, and this environment has none.")
    if values["calibration_size"] and not game.classes:
        raise InputError("--calibration_size needs a task with a set of labels.")
    for name in ("word_dropout", "distractors"):
        if values[name] and (not game.has_examples or game.shows_photos):
            raise InputError(f"--{name} needs a Task or a --dataset, with texts to vary.")


def _check_launch(config: TrainConfig, game: Game) -> None:
    in_step = is_sharded(config) or (config.use_vllm and config.vllm_mode == "server")
    if in_step and config.world_size > 1 and not game.one_turn:
        raise InputError("Episodes of several turns cannot use sharded weights or a vLLM server.")
    if config.keep_best and is_sharded(config):
        raise InputError("--keep_best cannot save sharded weights.")
    if config.use_muon and is_sharded(config):
        raise InputError(preparation.NO_MUON)
