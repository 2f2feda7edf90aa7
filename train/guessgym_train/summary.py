"""A run's records: `run.json` when it starts, `summary.json` and a table when it ends."""

import json
import platform
import secrets
import statistics
from dataclasses import fields
from importlib.metadata import version
from typing import Any

from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.statistics import by_level, estimates, means, written
from guessgym.rollouts import Env, task_of
from guessgym.task import Example
from guessgym.terminal import print_table
from guessgym_train.config import TrainConfig
from guessgym_train.hardware import describe_hardware, peak_memory_mb
from guessgym_train.recorder import Recorder
from guessgym_train.run_folder import STAGES, TEXT_SLOT

_LIBRARIES = ("guessgym", "torch", "transformers", "trl", "peft", "accelerate", "gymnasium")


def run_record(config: TrainConfig, env: Env) -> dict[str, Any]:
    """What resuming, `guessgym guess` and `guessgym eval` need to know about a run."""
    task = task_of(env)
    spec = env.unwrapped.spec
    return {
        "id": secrets.token_hex(4),
        "env_id": spec.id if spec else config.env_id,
        "task_class": type(task).__name__,
        "task_arguments": task.config.model_dump(mode="json", exclude_unset=True),
        "data_hash": task.data_hash(),
        "success_metric": task.success_metric,
        "format_metric": task.format_metric,
        "prompt": task.messages(Example("", TEXT_SLOT, "")) if task.candidates else None,
        "candidates": {answer: task.reply(answer) for answer in task.candidates},
        "settings": _plain(config.settings),
    }


def full_config(config: TrainConfig) -> dict[str, Any]:
    known = {field.name for field in fields(config)}
    return _plain({name: value for name, value in config.to_dict().items() if name in known})


def make_summary(recorder: Recorder, run: dict[str, Any], dtype: str) -> dict[str, Any]:
    stages = recorder.folder.read_stages()
    baselines = baseline_rollouts(recorder.env, recorder.eval_indices)
    return {
        "stages": {stage: means(rollouts) for stage, rollouts in stages.items()},
        "intervals": {stage: estimates(rollouts) for stage, rollouts in stages.items()},
        "levels": {
            stage: {level: means(group) for level, group in by_level(rollouts).items()}
            for stage, rollouts in (stages | baselines).items()
        },
        "baselines": {
            name: estimates(rollouts) for name, rollouts in baselines.items() if rollouts
        },
        "best": recorder.best,
        "eval_examples": len(recorder.eval_indices),
        "seconds": recorder.seconds,
        "seconds_per_step": statistics.median(recorder.step_seconds or [0.0]),
        "peak_memory_mb": peak_memory_mb(),
        "hardware": f"{describe_hardware(recorder.config.device)}, {dtype}",
        **{key: run[key] for key in ("env_id", "task_arguments", "data_hash", "success_metric")},
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
        "config": full_config(recorder.config),
    }


def print_summary(summary: dict[str, Any], format_metric: str) -> None:
    metric, by_stage = summary["success_metric"], summary["levels"]
    levels = [level for level in by_stage["base"] if level != "all"]
    rows = [
        [
            STAGES.get(name, name),
            written(scores[metric]),
            *(f"{by_stage[name][level][metric]:.2f}" for level in levels),
            f"{scores[format_metric]['mean']:.2f}",
            f"{scores['reward']['mean']:.2f}",
        ]
        for name, scores in (summary["intervals"] | summary["baselines"]).items()
        if scores
    ]
    if rows:
        title = f"\n{metric} on {summary['eval_examples']} held-out examples, greedy decoding"
        print_table(title, ["", "all [95% interval]", *levels, "format", "reward"], rows)


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=str))
    return plain
