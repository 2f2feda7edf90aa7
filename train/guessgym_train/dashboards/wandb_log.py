"""Logging a run to W&B."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from guessgym.rollouts import Rollout
from guessgym.task import Task
from guessgym.terminal import note

_SAMPLE_REPLIES = 60
_MATRIX_LABELS = 60
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "run.json", "summary.json")


def is_logged_in() -> bool:
    """Looks for credentials as W&B does, but neither prompts nor contacts a server."""
    from wandb.sdk.lib import wbauth

    host = os.environ.get("WANDB_BASE_URL") or wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="guessgym", prompt=False) is not None


class WandbLog:
    """Does nothing outside an enabled `session`."""

    def __init__(self, task: Task[Any]) -> None:
        self._task = task
        self._run: Any = None

    @contextmanager
    def session(
        self, enabled: bool, run_id: str, folder: Path, config: dict[str, Any]
    ) -> Iterator[None]:
        if not enabled:
            yield
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        mode = wandb.setup().settings.mode
        if mode == "online" and not is_logged_in():
            mode = "offline"
            note("No W&B login: logging offline. `wandb sync` can upload the run later.")
        with wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=os.environ.get("WANDB_DIR") or folder,
            project=os.environ.get("WANDB_PROJECT") or config["project"],
            name=config["run_name"] or folder.name,
            config=config,
            settings=wandb.Settings(console="off", quiet=True),
        ) as self._run:
            # W&B drops a point logged at a step it has passed, so our step is a metric instead.
            self._run.define_metric("step", hidden=True)
            self._run.define_metric("*", step_metric="step")
            yield

    def log(self, point: dict[str, Any]) -> None:
        if self._run:
            self._run.log(point)

    def log_replies(self, step: int, rollouts: Sequence[Rollout]) -> None:
        if not self._run:
            return
        columns = ["id", "level", "text", "reply", "guess", "answer", "reward"]
        rows = [[getattr(r, column) for column in columns] for r in rollouts[:_SAMPLE_REPLIES]]
        point = {"step": step, "replies/samples": wandb.Table(columns=columns, data=rows)}
        if 0 < len(self._task.candidates) <= _MATRIX_LABELS:
            labels = [*self._task.candidates, "(other)"]
            position = {label: index for index, label in enumerate(labels)}
            point["replies/confusion_matrix"] = wandb.plot.confusion_matrix(
                y_true=[position[r.answer] for r in rollouts],
                preds=[position.get(r.guess, len(labels) - 1) for r in rollouts],
                class_names=labels,
                title="Held-out answers and guesses",
            )
        self._run.log(point)

    def log_summary(self, summary: dict[str, Any], adapter: Path | None) -> None:
        if not self._run:
            return
        figures = {key: summary[key] for key in ("seconds", "seconds_per_step", "peak_memory_mb")}
        for name, scores in (summary["intervals"] | summary["baselines"]).items():
            figures |= {
                f"result/{name}/{metric}": value["mean"] for metric, value in scores.items()
            }
        self._run.summary.update(figures)
        if adapter:
            artifact = wandb.Artifact(f"adapter-{self._run.id}", type="model")
            for name in _ADAPTER_FILES:
                artifact.add_file(str(adapter / name))
            self._run.log_artifact(artifact)
