"""Logging a run, or any model's evaluation, to W&B under the same keys."""

import os
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

from guessgym.data.images import image_of
from guessgym.data.splits import grouped
from guessgym.evaluation.statistics import (
    Estimate,
    by_label,
    by_level,
    curve_point,
    estimates,
    metric_names,
)
from guessgym.game import Game
from guessgym.rollouts import Rollout, as_scored
from guessgym.secrets import masked
from guessgym.terminal import note

_INIT_SECONDS = 30
# `accelerate launch` ends W&B's service along with us, and the checkpoint must still be saved.
_SERVICE_GONE = (ConnectionError, HandleAbandonedError, MailboxClosedError)
_TABLE_ROWS, _MISTAKEN_PHOTOS = 300, 60
_MATRIX_LABELS = 60
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "run.json", "summary.json")


def is_logged_in() -> bool:
    """Looks for credentials as W&B does, but neither prompts nor contacts a server."""
    from wandb.sdk.lib import wbauth

    host = os.environ.get("WANDB_BASE_URL") or wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="guessgym", prompt=False) is not None


class WandbLog:
    """Does nothing outside an enabled `session`."""

    def __init__(self, game: Game, log_rows: bool) -> None:
        self._log_rows = log_rows  # Otherwise texts and replies stay in the run folder.
        self._game, self._labels = game, game.classes
        self.baselines: dict[str, dict[str, Estimate]] = {}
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
        name, group = config.get("run_name") or folder.name, None
        if re.fullmatch(r"seed-\d+", folder.name):
            group = config.get("run_name") or folder.resolve().parent.name
            name = f"{group}-{folder.name}"
        env = masked(self._game.origin.all_arguments)
        entity, _, project = (os.environ.get("WANDB_PROJECT") or config["project"]).rpartition("/")
        start = partial(
            wandb.init,
            id=run_id,
            dir=os.environ.get("WANDB_DIR") or folder.resolve(),  # its service may run elsewhere
            entity=entity or None,
            project=project,
            name=name,
            group=group,
            config=config | {"env": env, "data_hash": self._game.data_hash()},
            settings=wandb.Settings(console="off", quiet=True, **patience),
        )
        try:
            run = start(mode=mode, resume="allow")
        except wandb.errors.Error as error:
            note(f"W&B cannot be used ({str(error)[:200]}): logging offline, for `wandb sync`.")
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)  # a parent's service would still hold this id
            run = start(mode="offline", resume="allow")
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
            self.log({"step": step, name: self._table(rollouts)})

    def log_evaluation(
        self, step: int, split: str, rollouts: Sequence[Rollout], headline: str
    ) -> None:
        """What goes beside the means: intervals, baselines, each label's recall, and replies."""
        if not self._run:
            return
        point: dict[str, Any] = {"step": step}
        if self._log_rows:
            point["replies/samples"] = self._table(rollouts)
        levels = {
            f"/{level}": group for level, group in by_level(rollouts).items() if level != "all"
        }
        shown = (headline, self._game.format_metric, "reward")
        for level, group in {"": rollouts, **levels}.items():
            for name, score in estimates(group).items():
                for bound in ("low", "high") if name in shown and score["low"] is not None else ():
                    point[f"{split}{'_by_level' * bool(level)}_{bound}/{name}{level}"] = score[
                        bound
                    ]
        for baseline, scores in self.baselines.items():
            point |= {
                f"baseline/{n}/{baseline}": s["mean"] for n, s in scores.items() if n in shown
            }
        labels = by_label(rollouts)["labels"] if self._labels else {}
        point |= {f"{split}_recall/{label}": scores["recall"] for label, scores in labels.items()}
        if mistakes := [r for r in rollouts if r.thumbnail and self._log_rows][:_MISTAKEN_PHOTOS]:
            point["replies/mistakes"] = [
                wandb.Image(image_of(r.thumbnail), caption=f"{r.answer}, not {r.guess}")
                for r in mistakes
            ]
        if 0 < len(self._labels) <= _MATRIX_LABELS:
            names = [*self._labels, "(other)"]
            position = {label: index for index, label in enumerate(names)}
            point["replies/confusion_matrix"] = wandb.plot.confusion_matrix(
                y_true=[position.get(r.answer, len(names) - 1) for r in rollouts],
                preds=[position.get(r.guess, len(names) - 1) for r in rollouts],
                class_names=names,
                title="Held-out answers and guesses",
            )
        self.log(point)

    def log_summary(self, summary: dict[str, Any], adapter: Path | None) -> None:
        if not self._run:
            return
        measures = ("seconds", "seconds_per_step", "peak_memory_mb", "usage")
        figures = {key: summary[key] for key in measures if key in summary}
        final = {"final": summary["intervals"][summary["kept"]]}
        for name, scores in (summary["intervals"] | final | summary["baselines"]).items():
            figures |= {
                f"result/{name}/{metric}": value["mean"] for metric, value in scores.items()
            }
        if summary.get("macro_f1") is not None:
            figures["result/macro_f1"] = summary["macro_f1"]
        self._run.summary.update(figures)
        if adapter:
            artifact = wandb.Artifact(f"adapter-{self._run.id}", type="model")
            for name in _ADAPTER_FILES:
                artifact.add_file(str(adapter / name))
            self._run.log_artifact(artifact)

    def _table(self, rollouts: Sequence[Rollout]) -> Any:
        """Every label and level is there before any comes twice. Wrong replies stand first."""
        success = (
            self._game.success_metric if rollouts[0].has(self._game.success_metric) else "reward"
        )
        wrong_first = sorted(rollouts, key=lambda rollout: rollout.value(success))
        kinds = grouped(wrong_first, lambda r: (r.answer if self._labels else "", r.level))
        in_turn = [r for rank in zip_longest(*kinds) for r in rank if r][
            : max(_TABLE_ROWS, len(kinds))
        ]
        own = ["id", "level", "text", "reply", "guess", "answer", "reward"]
        metrics = [name for name in metric_names(rollouts) if name not in (*own, "transcript")]
        extra = sorted(
            {name for r in rollouts for name in r.extra} - {*own, *metrics, "transcript"}
        )
        rows = [
            [
                *(getattr(r, n) for n in own),
                r.dialogue,
                *map(r.metrics.get, metrics),
                *map(r.extra.get, extra),
            ]
            for r in sorted(in_turn, key=lambda rollout: rollout.value(success))
        ]
        return wandb.Table(columns=[*own, "transcript", *metrics, *extra], data=rows)


def log_one_evaluation(
    game: Game,
    settings: dict[str, Any],
    report: dict[str, Any],
    rollouts: list[Rollout],
    folder: Path,
    log_rows: bool,
) -> None:
    """As a run of one point, at step 0."""
    log, split = WandbLog(game, log_rows), settings.get("split", "eval")
    names = {"env_id": game.name, "model_name_or_path": settings["model"]}
    config = settings | names | {"run_name": Path(settings["model"]).name}
    del config["task_arguments"]  # they are logged as `env`
    log.baselines = report["baselines"]
    rollouts = as_scored(rollouts, report["success_metric"])
    with log.session(True, secrets.token_hex(4), folder, config):
        log.log({"step": 0, **curve_point(split, rollouts)})
        log.log_evaluation(0, split, rollouts, report["success_metric"])
        log.log_summary(
            {**report, "kept": "final", "intervals": {"final": report["metrics"]}}, None
        )
