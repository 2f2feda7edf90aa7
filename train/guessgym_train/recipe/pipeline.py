"""A whole run, in order: it is planned, given a folder, trained, scored and written down."""

import os
import platform
import shlex
import statistics
import time
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from guessgym.errors import DataWarning, warn
from guessgym.evaluation.audit import data_findings
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.statistics import estimates, means
from guessgym.evaluation.trial import on_threads_if_it_waits, try_out
from guessgym.rollouts import Rollout
from guessgym.terminal import note, say
from guessgym_train.models.embeddings import embedding_baseline, photo_baseline
from guessgym_train.models.hardware import describe_hardware, peak_memory_mb, using_threads
from guessgym_train.models.loading import fingerprint_of
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.launch.interruptions import Interruptions
from guessgym_train.recipe.launch.processes import (
    is_main_process,
    leaving_no_trace,
    new_shared_folder,
    run_and_share_errors,
)
from guessgym_train.recipe.launch.seeds import train_each_seed
from guessgym_train.recipe.policy import exact_policy, make_policy
from guessgym_train.recipe.preparation import Plan, open_requested_game, prepare
from guessgym_train.recipe.stages import Stages
from guessgym_train.recipe.watching.calibrating import calibrate
from guessgym_train.recipe.watching.recorder import Recorder
from guessgym_train.runs import resuming, trust, uploading
from guessgym_train.runs.checkpoints import remove_damaged_checkpoints
from guessgym_train.runs.dashboards.report import write_report
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.rows import ROWS
from guessgym_train.runs.summary import print_footnotes, print_scores, scores
from guessgym_train.runs.verdict import verdict
from guessgym_train.settings.config import TrainConfig
from guessgym_train.settings.request import Request

_LIBRARIES = ("guessgym", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")
_ROWS_AUDITED = 20_000  # Of each split. `guessgym audit` reads them all.


def train(config: TrainConfig, env: object = None) -> dict[str, Any]:
    """Train, and return what `summary.json` holds (nothing, outside the main process).

    `env` is a `Task` or a Gymnasium env, wrapped or not, to use in place of `config.env_id`. It
    serves both splits. Ctrl-C or SIGTERM saves a checkpoint and raises `KeyboardInterrupt`.
    """
    interruptions = Interruptions()
    with leaving_no_trace(), interruptions.listening(), warnings.catch_warnings():
        if not is_main_process():
            warnings.simplefilter("ignore", DataWarning)
        if config.hub_token:
            os.environ["HF_TOKEN"] = config.hub_token
        run = partial(_run, env=env, interruptions=interruptions)
        if config.seeds:
            return train_each_seed(config, run, interruptions)
        return run(config)


def _run(config: TrainConfig, env: object, interruptions: Interruptions) -> dict[str, Any]:
    """Do one run, with one seed."""
    started = time.monotonic()
    request = Request.of(config)
    with using_threads(request["num_threads"]), ExitStack() as stack:
        plan = _plan(request, env, stack)
        policy = make_policy(plan)

        folder = _claim_folder(request, plan, stack)
        recorder = Recorder(policy, plan, folder, started)
        stages = Stages(policy, plan, recorder)  # This is the last that can refuse a setting.
        _begin_records(request, plan, policy, recorder)
        if not interruptions.resume_with:
            interruptions.resume_with = shlex.quote(str(folder.path))

        logs_to_wandb = is_main_process() and "wandb" in (plan.settings.report_to or ())
        described = _described(plan, folder)
        session = recorder.wandb.session(logs_to_wandb, plan.record.id, folder.path, described)
        stack.enter_context(session)
        baselines = _baselines(policy, plan) | recorder.base_with_schemas()
        recorder.wandb.baselines = {name: estimates(played) for name, played in baselines.items()}

        kept = stages.run(interruptions)

        baselines |= recorder.fixed_openings()
        unconstrained = recorder.unconstrained()
        if not is_main_process():
            return {}
        summary = _summary(policy, plan, recorder, kept, baselines)
        if unconstrained:
            summary["unconstrained"] = means(unconstrained)
        _finish_records(plan, recorder, summary)

    _conclude(plan, folder, summary)
    return folder.read("summary.json")


def _plan(request: Request, env: object, stack: ExitStack) -> Plan:
    """Open the game, plan the run, and look for faults that would otherwise be silent."""
    if request["push_to_hub"]:
        uploading.require_login()
    named = _named_folder(request)
    if named and not _resumes_in_place(request):
        named.require_unused()

    game = open_requested_game(request, env)
    stack.callback(game.close)
    plan = prepare(request, game)
    if request.earlier and plan.checkpoint:
        stored = plan.record.settings.model_dump()
        resuming.check_resumable(
            request.earlier, plan.checkpoint, stored, _resumes_in_place(request)
        )

    for finding in data_findings(plan.game, _ROWS_AUDITED):
        warn(f"Audit: {finding}")
    for fault in run_and_share_errors(lambda: list(try_out(plan.game))):
        warn(fault)
    game = run_and_share_errors(lambda: on_threads_if_it_waits(plan.game))
    stack.callback(game.close)
    return replace(plan, game=game)


def _named_folder(request: Request) -> RunFolder | None:
    if request["output_dir"]:
        return RunFolder(request["output_dir"])
    return request.earlier


def _resumes_in_place(request: Request) -> bool:
    named = _named_folder(request)
    return bool(
        request.earlier and named and request.earlier.path.resolve() == named.path.resolve()
    )


def _claim_folder(request: Request, plan: Plan, stack: ExitStack) -> RunFolder:
    """Return the run's folder, which no other command can write until this one ends."""
    short_name = Path(plan.game.name).name.rpartition(":")[2]
    folder = _named_folder(request) or RunFolder(new_shared_folder(short_name))

    def claim() -> None:
        if is_main_process():
            stack.enter_context(folder.locked())
            if not _resumes_in_place(request):
                folder.require_unused()  # Another run may have come while the model loaded.

    run_and_share_errors(claim)
    return folder


def _begin_records(request: Request, plan: Plan, policy: Policy, recorder: Recorder) -> None:
    """Say what the run will do, and write down what it is trained on before it is trained."""
    folder = recorder.folder
    if request.earlier and plan.checkpoint:
        progress = plan.checkpoint.read_progress()
        if not _resumes_in_place(request):
            if is_main_process():
                resuming.carry_over(request.earlier, plan.checkpoint, folder)
            if not resuming.has_best_of(request.earlier, plan.checkpoint):
                progress = progress.model_copy(update={"best": None})
        recorder.restore(progress)
    if not is_main_process():
        return

    note(f"Training {plan.settings.model_name_or_path} on {plan.game.name} into {folder.path}")
    chosen = plan.settings.explain()
    if chosen:
        note("\n  ".join(["Chosen for you, and why:", *chosen]))
    for remark in plan.remarks:
        note(remark)

    remove_damaged_checkpoints(folder, plan.checkpoint)
    record = plan.record.model_copy(update={"base_fingerprint": fingerprint_of(policy.model)})
    folder.write(ROWS, plan.rows)
    folder.write("run.json", record)
    trust.remember(folder.read_run())


def _baselines(policy: Policy, plan: Plan) -> dict[str, list[Rollout]]:
    """Score what can be had without training the policy, on the same held-out cases."""
    game = plan.game
    answers: dict[str, list[str]] = {}
    if plan.settings.embedding_baseline:
        answers |= embedding_baseline(game, plan.held_out)
    # Every process does this, since it also encodes the photos that training will need.
    practice = plan.train_rows.practice
    answers |= photo_baseline(game, policy.codec, practice, plan.held_out, not is_main_process())
    if not is_main_process():
        return {}
    return baseline_rollouts(game, plan.held_out, answers)


def _summary(
    policy: Policy, plan: Plan, recorder: Recorder, kept: str, baselines: dict[str, list[Rollout]]
) -> dict[str, Any]:
    """Calibrate the kept adapter, and return what `summary.json` holds."""
    folder = recorder.folder
    rows = plan.train_rows
    with exact_policy(policy, plan) as exact:
        exact.model.eval()
        calibration = calibrate(
            exact, plan.game, folder, rows.practice, rows.calibration, plan.held_out
        )

    progress = recorder.progress().model_dump(mode="json")
    dtype = str(policy.model.dtype).removeprefix("torch.")
    libraries = {name: version(name) for name in _LIBRARIES}
    stages = folder.read_stages()
    for rollouts in stages.values():  # Some may be from before the run was resumed.
        recorder.scored(rollouts)
    return {
        **scores(stages, baselines, kept, recorder.headline, has_labels=bool(plan.game.classes)),
        "eval_examples": len(plan.held_out),
        "train_scores": progress["train_scores"],
        "stopped_early_from": progress["stopped_early_from"],
        "best": progress["best"],
        "calibration": calibration,
        "seconds": recorder.seconds,
        "seconds_per_step": statistics.median(recorder.step_seconds or [0.0]),
        "peak_memory_mb": peak_memory_mb(),
        "hardware": f"{describe_hardware(plan.settings.device)}, {dtype}",
        "versions": {"python": platform.python_version(), **libraries},
        "env_id": plan.record.env_id,
        "task_arguments": plan.record.task_arguments,
        "data_hash": plan.record.data_hash,
        "config": _described(plan, folder),
    }


def _finish_records(plan: Plan, recorder: Recorder, summary: dict[str, Any]) -> None:
    folder = recorder.folder
    folder.write("history.json", {"history": recorder.history})
    folder.write("summary.json", summary)
    write_report([folder], folder.path / "report.html")
    recorder.wandb.log_summary(summary, folder.path if plan.settings.wandb_log_adapter else None)


def _conclude(plan: Plan, folder: RunFolder, summary: dict[str, Any]) -> None:
    """Print the scores and the verdict, and upload the model if that was asked for."""
    print_scores(summary, plan.game.format_metric)
    for sentence in verdict(summary, folder.read_stages()):
        say(sentence)
    print_footnotes(summary)
    say(f"Took {summary['seconds']:.0f} s. The adapter and report.html are in {folder.path}")

    settings = plan.settings
    if settings.push_to_hub:
        address = uploading.upload_adapter(
            folder.path, settings.hub_model_id, settings.hub_private_repo
        )
        say(f"The adapter is at {address}")


def _described(plan: Plan, folder: RunFolder) -> dict[str, Any]:
    return plan.settings.to_log() | {"output_dir": str(folder.path)}
