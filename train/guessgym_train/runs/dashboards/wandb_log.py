"""Logging a run to W&B."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

from guessgym.data.images import image_of
from guessgym.rollouts import Rollout
from guessgym.terminal import note

_INIT_SECONDS = 30
# `accelerate launch` ends W&B's service along with us, and the checkpoint must still be saved.
_SERVICE_GONE = (ConnectionError, HandleAbandonedError, MailboxClosedError)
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

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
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
        patience = {} if "WANDB_INIT_TIMEOUT" in os.environ else {"init_timeout": _INIT_SECONDS}
        start = partial(
            wandb.init,
            id=run_id,
            dir=os.environ.get("WANDB_DIR") or folder.resolve(),  # its service may run elsewhere
            project=os.environ.get("WANDB_PROJECT") or config["project"],
            name=config["run_name"] or folder.name,
            config=config,
            settings=wandb.Settings(console="off", quiet=True, **patience),
        )
        try:
            run = start(mode=mode, resume="allow" if mode == "online" else None)
        except wandb.errors.Error as error:
            note(f"W&B cannot be used ({str(error)[:200]}): logging offline, for `wandb sync`.")
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)  # a parent's service would still hold this id
            run = start(mode="offline")
        # W&B drops a point logged at a step it has passed, so our step is a metric instead.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        self._run, failed = run, True
        try:  # as a context manager, the run would print a traceback for Ctrl-C
            yield
            failed = False
        finally:
            try:
                run.finish(int(failed))
            except _SERVICE_GONE:
                with suppress(*_SERVICE_GONE):
                    wandb.teardown()  # else it fails again at exit, with a traceback

    def log(self, point: dict[str, Any]) -> None:
        if self._run:
            with suppress(*_SERVICE_GONE):
                self._run.log(point)

    def log_table(self, step: int, name: str, rollouts: Sequence[Rollout]) -> None:
        if self._run:
            self.log({"step": step, name: _table(rollouts)})

    def log_replies(self, step: int, rollouts: Sequence[Rollout]) -> None:
        if not self._run:
            return
        point: dict[str, Any] = {"step": step, "replies/samples": _table(rollouts)}
        if mistakes := [r for r in rollouts if r.thumbnail][:_SAMPLE_REPLIES]:
            point["replies/mistakes"] = [
                wandb.Image(image_of(r.thumbnail), caption=f"{r.answer}, not {r.guess}")
                for r in mistakes
            ]
        if 0 < len(self._labels) <= _MATRIX_LABELS:
            labels = [*self._labels, "(other)"]
            position = {label: index for index, label in enumerate(labels)}
            point["replies/confusion_matrix"] = wandb.plot.confusion_matrix(
                y_true=[position.get(r.answer, len(labels) - 1) for r in rollouts],
                preds=[position.get(r.guess, len(labels) - 1) for r in rollouts],
                class_names=labels,
                title="Held-out answers and guesses",
            )
        self.log(point)

    def log_summary(self, summary: dict[str, Any], adapter: Path | None) -> None:
        if not self._run:
            return
        figures = {key: summary[key] for key in ("seconds", "seconds_per_step", "peak_memory_mb")}
        for name, scores in (summary["intervals"] | summary["baselines"]).items():
            figures |= {
                f"result/{name}/{metric}": value["mean"] for metric, value in scores.items()
            }
        if summary["macro_f1"] is not None:
            figures["result/macro_f1"] = summary["macro_f1"]
        self._run.summary.update(figures)
        if adapter:
            artifact = wandb.Artifact(f"adapter-{self._run.id}", type="model")
            for name in _ADAPTER_FILES:
                artifact.add_file(str(adapter / name))
            self._run.log_artifact(artifact)


def _table(rollouts: Sequence[Rollout]) -> Any:
    columns = ["id", "level", "text", "reply", "guess", "answer", "reward"]
    rows = [
        [*(getattr(r, name) for name in columns), r.dialogue] for r in rollouts[:_SAMPLE_REPLIES]
    ]
    return wandb.Table(columns=[*columns, "transcript"], data=rows)
