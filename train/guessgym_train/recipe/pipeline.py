"""A whole run: it is checked and given a folder, its stages run, and their records are written."""

import json
import os
import platform
import statistics
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from guessgym.errors import DataWarning, InputError, warn
from guessgym.evaluation.audit import data_findings
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.game import Game
from guessgym.rollouts import Rollout
from guessgym.terminal import note, say
from guessgym_train.config import TrainConfig
from guessgym_train.grpo.cores import sharing_cores
from guessgym_train.models.embeddings import embedding_baseline, photo_baseline
from guessgym_train.models.hardware import describe_hardware, peak_memory_mb, tune_process
from guessgym_train.recipe import preparation
from guessgym_train.recipe.calibrating import calibrate
from guessgym_train.recipe.fitting import fitted_prompt, fitted_training
from guessgym_train.recipe.processes import together
from guessgym_train.recipe.recorder import Recorder, RecorderSettings
from guessgym_train.recipe.schedule import hold_back
from guessgym_train.recipe.seeds import train_each_seed
from guessgym_train.recipe.stages import Stages
from guessgym_train.runs import checkpoints, record, resuming
from guessgym_train.runs.dashboards.report import write_report
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.summary import print_summary, scores

_LIBRARIES = ("guessgym", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
_ROWS_AUDITED = 20_000  # of each split; `guessgym audit` reads them all


def train(config: TrainConfig, env: Any = None) -> dict[str, Any]:
    """Train, and return what `summary.json` holds (nothing, outside the main process).

    `env` is a `Task` or a Gymnasium env, wrapped or not, to use in place of `config.env_id`. It
    serves both splits. Ctrl-C or SIGTERM saves a checkpoint and raises `KeyboardInterrupt`.
    """
    if config.seeds:
        return train_each_seed(config, lambda each: train(each, env))
    with _hub_token(config.hub_token), warnings.catch_warnings():
        if config.process_index > 0:
            warnings.simplefilter("ignore", DataWarning)
        settings = resuming.with_resumed_settings(config.given)
        settings["hub_token"] = None
        return _run(TrainConfig(**settings), env)


def _run(config: TrainConfig, env: Any) -> dict[str, Any]:
    started = time.monotonic()
    tune_process(config.num_threads)
    game = preparation.make_game(config, env)
    config = config.changed(env_id=game.name, **preparation.base_model(config))
    if config.fit_to_data and env is None:
        config = fitted_prompt(config, game)
    earlier = resuming.run_to_resume(config.given)
    named = config.given.get("output_dir") or (earlier.path if earlier else None)
    in_place = bool(earlier and named and earlier.path.resolve() == Path(named).resolve())
    if named and not in_place:
        RunFolder(named).require_unused()
    asked = Path(str(config.resume_from_checkpoint))
    checkpoint = checkpoints.choose_checkpoint(earlier, asked) if earlier else None
    codec = preparation.make_codec(config, game, checkpoint)
    config = fitted_training(config, game, codec) if config.fit_to_data else config
    practice = list(range(game.size("train")))
    practice, validation = hold_back(game, practice, config.validation_size, "--validation_size")
    practice, held_back = hold_back(game, practice, config.calibration_size, "--calibration_size")
    config = preparation.fitted(config, game, codec, len(practice))
    run = record.run_record(game, config.settings)
    if earlier:
        run["id"] = _check_same_data(earlier, run, game)
    if earlier and checkpoint:
        resuming.check_resumable(earlier, checkpoint, config.settings, in_place)
    for finding in data_findings(game, _ROWS_AUDITED):
        warn(f"Audit: {finding}")
    policy = preparation.make_policy(config, game, codec)
    is_main = config.process_index == 0
    if not named:
        created = (
            RunFolder.create(Path(game.name).name.rpartition(":")[2]).path if is_main else None
        )
        [named] = broadcast_object_list([created])
    folder = RunFolder(named)
    with ExitStack() as stack:
        if not config.num_threads:
            stack.enter_context(sharing_cores(policy.model))
        together(lambda: _claim(stack, folder, in_place) if is_main else None)
        recorder = Recorder(game, validation, config.part(RecorderSettings), folder, started)
        stages = Stages(policy, recorder, practice, config)  # the last that can refuse a setting
        if is_main:
            folder.write("run.json", run)
            reached = checkpoints.step_of(checkpoint) if checkpoint else None
            checkpoints.remove_damaged_checkpoints(folder, -1 if reached is None else reached)
            note(f"Training {config.model_name_or_path} on {game.name} into {folder.path}")
            if earlier and checkpoint:
                recorder.restore(resuming.carry_over(earlier, checkpoint, folder))
        described = _described(config, folder)
        use_wandb = is_main and "wandb" in (config.report_to or ())
        stack.enter_context(recorder.wandb.session(use_wandb, run["id"], folder.path, described))
        answers = embedding_baseline(game, recorder.held_out) if config.embedding_baseline else {}
        answers |= photo_baseline(game, policy.codec, practice, recorder.held_out, not is_main)
        own_baselines = stages.run(checkpoint)
        if not is_main:
            return {}
        dtype = str(policy.model.dtype).removeprefix("torch.")
        calibration = calibrate(policy, game, folder, practice, held_back, recorder.held_out)
        baselines = baseline_rollouts(game, recorder.held_out, answers) | own_baselines
        summary = _summary(recorder, run, baselines) | {
            "calibration": calibration,
            "hardware": f"{describe_hardware(config.device)}, {dtype}",
            "config": described,
        }
        folder.write("history.json", {"history": recorder.history})
        folder.write("summary.json", summary)
        write_report([folder], folder.path / "report.html")
        recorder.wandb.log_summary(summary, folder.path if config.wandb_log_adapter else None)
    print_summary(summary, game.format_metric)
    say(f"Took {summary['seconds']:.0f} s. The adapter and report.html are in {folder.path}")
    return folder.read("summary.json")


def _claim(stack: ExitStack, folder: RunFolder, in_place: bool) -> None:
    stack.enter_context(folder.locked())
    if not in_place:  # again, as another run may have come and gone while the model loaded
        folder.require_unused()


def _check_same_data(earlier: RunFolder, run: dict[str, Any], game: Game) -> str:
    before = earlier.read_run()
    record.warn_if_edited(before, game)
    if before["data_hash"] != run["data_hash"]:
        raise InputError(
            f"{earlier.path} was trained on other data ({record.what_changed(earlier, game)}). "
            "To go on with this data, start a new run with --init_adapter."
        )
    return str(before["id"])


def _summary(
    recorder: Recorder, run: dict[str, Any], baselines: dict[str, list[Rollout]]
) -> dict[str, Any]:
    game = recorder.game
    return {
        **scores(recorder.folder.read_stages(), baselines, bool(game.candidates) and game.labelled),
        "best": recorder.best,
        "eval_examples": len(recorder.held_out),
        "seconds": recorder.seconds,
        "seconds_per_step": statistics.median(recorder.step_seconds or [0.0]),
        "peak_memory_mb": peak_memory_mb(),
        **{key: run[key] for key in ("env_id", "task_arguments", "data_hash", "success_metric")},
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
    }


def _described(config: TrainConfig, folder: RunFolder) -> dict[str, Any]:
    known = {field.name for field in fields(config)}
    values = {name: value for name, value in config.to_dict().items() if name in known}
    plain: dict[str, Any] = json.loads(json.dumps(values, default=str))
    return plain | {"output_dir": str(folder.path)}


@contextmanager
def _hub_token(token: str | None) -> Iterator[None]:
    """In the environment while the run lasts, since settings are pickled into each checkpoint."""
    before = os.environ.get("HF_TOKEN")
    os.environ.update({"HF_TOKEN": token} if token else {})
    try:
        yield
    finally:
        if token:
            del os.environ["HF_TOKEN"]
            os.environ.update({"HF_TOKEN": before} if before else {})
