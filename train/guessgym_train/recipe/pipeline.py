"""A whole run: it is checked and given a folder, its stages run, and their records are written."""

import json
import os
import platform
import shlex
import statistics
import time
import warnings
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from guessgym.errors import DataWarning, InputError, warn
from guessgym.evaluation.audit import data_findings
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.statistics import estimates
from guessgym.evaluation.trial import on_threads_if_it_waits, try_out
from guessgym.game import Game
from guessgym.rollouts import Rollout
from guessgym.terminal import note, say
from guessgym_train.config import TrainConfig
from guessgym_train.engine.cores import sharing_cores
from guessgym_train.models.embeddings import embedding_baseline, photo_baseline
from guessgym_train.models.hardware import describe_hardware, peak_memory_mb, using_threads
from guessgym_train.recipe import preparation
from guessgym_train.recipe.calibrating import calibrate
from guessgym_train.recipe.fitting import fit_prompt
from guessgym_train.recipe.interruptions import Interruptions
from guessgym_train.recipe.processes import leaving_no_trace, together
from guessgym_train.recipe.recorder import Recorder
from guessgym_train.recipe.seeds import train_each_seed
from guessgym_train.recipe.settings import resolve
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
    interruptions = Interruptions()
    with leaving_no_trace(), interruptions.listening(), warnings.catch_warnings():
        if config.process_index > 0:
            warnings.simplefilter("ignore", DataWarning)
        if config.hub_token:  # not in the settings, which are pickled into each checkpoint
            os.environ["HF_TOKEN"] = config.hub_token
        config = config.changed(**resuming.with_resumed_settings(config.given))
        run = partial(_run, env=env, interruptions=interruptions)
        with using_threads(config.num_threads):
            return train_each_seed(config, run, interruptions) if config.seeds else run(config)


def _run(asked: TrainConfig, env: Any, interruptions: Interruptions) -> dict[str, Any]:
    started, is_main = time.monotonic(), asked.process_index == 0
    game = preparation.make_game(asked, env)
    if asked.fit_to_data and env is None:
        game = fit_prompt(game)
    earlier = resuming.run_to_resume(asked.given)
    named = asked.given.get("output_dir") or (earlier.path if earlier else None)
    in_place = bool(earlier and named and earlier.path.resolve() == Path(named).resolve())
    if named and not in_place:
        RunFolder(named).require_unused()
    wanted = Path(str(asked.resume_from_checkpoint))
    checkpoint = checkpoints.choose_checkpoint(earlier, wanted) if earlier else None
    settings, codec = resolve(asked, game, checkpoint.path if checkpoint else None)
    config, practice = settings.config, settings.practice
    game = on_threads_if_it_waits(game.with_turns(config.max_turns, config.history))
    run = record.run_record(game, config.settings)
    if earlier:
        run["id"] = _check_same_data(earlier, run, game)
    if earlier and checkpoint:
        resuming.check_resumable(earlier, checkpoint, config.settings, in_place)
    for finding in data_findings(game, _ROWS_AUDITED):
        warn(f"Audit: {finding}")
    for fault in together(lambda: list(try_out(game))):
        warn(fault)
    policy = preparation.make_policy(settings.model, game, codec)
    if not named:
        stem = Path(game.name).name.rpartition(":")[2]
        [named] = broadcast_object_list([RunFolder.create(stem).path if is_main else None])
    folder = RunFolder(named)
    with ExitStack() as stack:
        stack.callback(game.close)
        if not config.num_threads:
            stack.enter_context(sharing_cores(policy.engine))
        together(lambda: _claim(stack, folder, in_place) if is_main else None)
        recorder = Recorder(policy, game, settings.validation, settings.recorder, folder, started)
        stages = Stages(policy, recorder, settings)  # the last that can refuse a setting
        if is_main:
            checkpoints.remove_damaged_checkpoints(folder, checkpoint)
            note(f"Training {config.model_name_or_path} on {game.name} into {folder.path}")
            if earlier and checkpoint:
                recorder.restore(resuming.carry_over(earlier, checkpoint, folder))
            folder.write("run.json", run)
        interruptions.resume_with = interruptions.resume_with or shlex.quote(str(folder.path))
        described, held_out = _described(config, folder), recorder.held_out
        use_wandb = is_main and "wandb" in (config.report_to or ())
        stack.enter_context(recorder.wandb.session(use_wandb, run["id"], folder.path, described))
        answers = embedding_baseline(game, held_out) if config.embedding_baseline else {}
        answers |= photo_baseline(game, policy.codec, practice, held_out, not is_main)
        baselines = baseline_rollouts(game, held_out, answers) if is_main else {}
        recorder.wandb.baselines = {name: estimates(played) for name, played in baselines.items()}
        stages.run(checkpoint, interruptions)
        own_baselines = recorder.fixed_openings()
        if not is_main:
            return {}
        dtype = str(policy.model.eval().dtype).removeprefix("torch.")
        calibration = calibrate(policy, game, folder, practice, settings.calibration, held_out)
        summary = _summary(recorder, run, baselines | own_baselines) | {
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
        **scores(recorder.folder.read_stages(), baselines, bool(game.classes)),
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
