"""Logging a run, or any model's evaluation, to W&B under the same keys.

W&B is sent figures and settings. Texts, replies, answers, labels and photos need --log_rows.
"""

import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import wandb
from wandb.sdk.lib import wbauth
from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError

from guessgym.errors import warn
from guessgym.evaluation.statistics import Estimate, by_label, by_level, curve_point, estimates
from guessgym.game import Game
from guessgym.rollouts import Rollout, as_scored
from guessgym.secrets import masked
from guessgym.terminal import note
from guessgym_train.runs.dashboards.privacy import without_texts
from guessgym_train.runs.dashboards.wandb_media import (
    confusion_matrix,
    mistaken_photos,
    replies_table,
)
from guessgym_train.runs.folder import ADAPTER_FILES, RunFolder
from guessgym_train.runs.summary import Summary, row_titles
from guessgym_train.runs.verdict import verdict

Scores = Mapping[str, Mapping[str, Estimate]]  # Of stages or baselines, and then by metric.

_INIT_SECONDS = 30
# `accelerate launch` ends W&B's service along with us, and the checkpoint must still be saved.
_SERVICE_GONE = (ConnectionError, HandleAbandonedError, MailboxClosedError)
_MOST_LABELS_IN_A_MATRIX = 60
_COSTS = ("seconds", "seconds_per_step", "peak_memory_mb", "usage")
# These settings repeat the env's arguments, which are logged as `env` and `eval_env`.
_ENV_SETTINGS = ("env_args", "eval_env_args", "task_arguments", "eval_arguments")


def is_logged_in() -> bool:
    """Look for credentials as W&B does, but neither prompt nor contact a server."""
    host = os.environ.get("WANDB_BASE_URL") or wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="guessgym", prompt=False) is not None


class WandbLog:
    """The W&B run of a training run or an evaluation. It does nothing outside a `session`."""

    def __init__(self, game: Game, log_rows: bool) -> None:
        self.baselines: Scores = {}
        self._game = game
        self._log_rows = log_rows
        self._run: wandb.Run | None = None
        self._folder = Path()

    @contextmanager
    def session(
        self, enabled: bool, run_id: str, folder: Path, config: Mapping[str, Any]
    ) -> Iterator[None]:
        """Start the W&B run, or resume the one with this id, and finish it afterwards."""
        if not enabled:
            yield
            return
        if config.get("log_completions") and not self._log_rows:
            warn("W&B gets no completions without --log_rows, since they hold your rows.")
        self._folder = folder
        run = self._start(run_id, config)
        self._run = run

        # As a context manager of its own, the run would print a traceback for Ctrl-C.
        exit_code = 1
        try:
            yield
            exit_code = 0
        finally:
            self._run = None
            try:
                run.finish(exit_code)
            except _SERVICE_GONE:
                with suppress(*_SERVICE_GONE):
                    wandb.teardown()  # Otherwise it fails again at exit, with a traceback.

    def log(self, point: Mapping[str, object]) -> None:
        """Add a point, which has a `step`, to the curves."""
        if self._run:
            with suppress(*_SERVICE_GONE):
                self._run.log(dict(point))

    def log_table(self, step: int, name: str, rollouts: Sequence[Rollout]) -> None:
        """Log rollouts as a table, if W&B may have rows."""
        if self._run and self._log_rows:
            self.log({"step": step, name: replies_table(self._game, rollouts)})

    def log_evaluation(
        self, step: int, split: str, rollouts: Sequence[Rollout], headline: str
    ) -> None:
        """Log what goes beside the means: intervals, baselines, each label's recall and replies."""
        if not self._run:
            return
        metrics = (headline, self._game.format_metric, "reward")
        point: dict[str, object] = {"step": step}

        point |= _intervals(split, rollouts, metrics)
        for baseline, scores in self.baselines.items():
            for metric in scores.keys() & metrics:
                point[f"baseline/{metric}/{baseline}"] = scores[metric]["mean"]

        titles = self._label_titles()
        for label, label_scores in by_label(rollouts)["labels"].items():
            if label in titles:
                point[f"{split}_recall/{titles[label]}"] = label_scores["recall"]
        if 0 < len(titles) <= _MOST_LABELS_IN_A_MATRIX:
            point["replies/confusion_matrix"] = confusion_matrix(rollouts, titles)

        if self._log_rows:
            point["replies/samples"] = replies_table(self._game, rollouts)
            photos = mistaken_photos(rollouts)
            if photos:
                point["replies/mistakes"] = photos
        self.log(point)

    def log_summary(self, summary: Summary, adapter: Path | None) -> None:
        """Log a finished run's scores and verdict, and the adapter in `adapter` if it is given."""
        if not self._run:
            return
        kept = summary["kept"]
        stages = RunFolder(self._folder).read_stages()
        titles = row_titles(summary)
        scores = {name: found for name, found in summary["intervals"].items() if name in titles}
        self.log_result(summary, scores | {"final": summary["intervals"][kept]})
        self._run.summary.update(
            {"result/kept": kept, "result/verdict": " ".join(verdict(summary, stages))}
        )
        if self._log_rows and stages[kept]:  # The latest table may be of a stage that was dropped.
            rollouts = as_scored(stages[kept], summary["success_metric"])
            self._run.summary["result/replies"] = replies_table(self._game, rollouts)

        if adapter:
            names = list(ADAPTER_FILES)
            if self._log_rows:  # These hold the prompt and the labels.
                names += ["run.json", "summary.json"]
            artifact = wandb.Artifact(f"adapter-{self._run.id}", type="model")
            for name in names:
                artifact.add_file(str(adapter / name))
            self._run.log_artifact(artifact)

    def log_result(self, result: Summary, scores: Scores) -> None:
        """Put `scores`, and the baselines and costs of a run or evaluation, in W&B's summary."""
        if not self._run:
            return
        figures = {name: result[name] for name in _COSTS if name in result}
        figures["result/headline"] = result["success_metric"]
        for name, found in {**scores, **result["baselines"]}.items():
            for metric, estimate in found.items():
                figures[f"result/{name}/{metric}"] = estimate["mean"]
        if result.get("macro_f1") is not None:
            figures["result/macro_f1"] = result["macro_f1"]
        self._run.summary.update(figures)

    def _start(self, run_id: str, config: Mapping[str, Any]) -> wandb.Run:
        """Start the run online if that is possible, and else offline."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        mode = wandb.setup().settings.mode
        if mode == "online" and not is_logged_in():
            mode = "offline"
            note("No W&B login: logging offline. `wandb sync` can upload the run later.")

        entity, _, project = (os.environ.get("WANDB_PROJECT") or config["project"]).rpartition("/")
        name, group = _name_and_group(self._folder, config.get("run_name"))
        start = partial(
            wandb.init,
            id=run_id,
            # Without this offline too, `wandb sync` would write a resumed run over its first part.
            resume="allow",
            # The path is absolute, since W&B's service may run in another folder.
            dir=os.environ.get("WANDB_DIR") or self._folder.resolve(),
            entity=entity or None,
            project=project,
            name=name,
            group=group,
            config=self._config(config),
            settings=_wandb_settings(),
        )
        try:
            run = start(mode=mode)
        except wandb.errors.Error as error:
            note(f"W&B cannot be used ({str(error)[:200]}): logging offline, for `wandb sync`.")
            wandb.teardown()
            os.environ.pop("WANDB_SERVICE", None)  # A parent's service would still hold this id.
            run = start(mode="offline")

        # W&B drops a point logged at a step that it has passed, so our step is a metric instead.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return run

    def _config(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings and the env's arguments, as far as W&B may have them."""
        config = {name: value for name, value in settings.items() if name not in _ENV_SETTINGS}
        config["env"] = self._sendable(self._game.origin.all_arguments)
        config["eval_env"] = self._sendable(self._game.origin.eval_arguments)
        config["data_hash"] = self._game.data_hash()
        if "system_prompt" in config:
            config |= self._sendable({"system_prompt": config["system_prompt"]})
        return config

    def _sendable(self, arguments: Mapping[str, object]) -> dict[str, object]:
        without_secrets = masked(dict(arguments))
        if self._log_rows:
            return without_secrets
        return without_texts(without_secrets, self._game.choices.candidates)

    def _label_titles(self) -> dict[str, str]:
        """Return what W&B calls each label. Labels are rows' answers, so by default a number."""
        labels = self._game.classes
        if self._log_rows:
            return {label: label for label in labels}
        return {label: f"label {number}" for number, label in enumerate(sorted(labels), 1)}


def log_one_evaluation(
    game: Game,
    settings: Mapping[str, Any],
    report: Mapping[str, Any],
    rollouts: Sequence[Rollout],
    folder: Path,
    log_rows: bool,
) -> None:
    """Log an evaluation as a run of one point, at step 0."""
    split = settings.get("split", "eval")
    headline = report["success_metric"]
    rollouts = as_scored(rollouts, headline)
    config = {
        **settings,
        "env_id": game.name,
        "model_name_or_path": settings["model"],
        "run_name": Path(settings["model"]).name,
    }

    log = WandbLog(game, log_rows)
    log.baselines = report["baselines"]
    with log.session(True, secrets.token_hex(4), folder, config):
        log.log({"step": 0, **curve_point(split, rollouts)})
        log.log_evaluation(0, split, rollouts, headline)
        log.log_result(report, {"final": report["metrics"]})
        log.log_table(0, "result/replies", rollouts)


def _wandb_settings() -> wandb.Settings:
    settings = wandb.Settings(
        quiet=True,
        # The terminal's output, the command line and uncommitted changes may hold rows or keys.
        console="off",
        x_disable_meta=True,
        disable_git=True,
        save_code=False,
    )
    if "WANDB_INIT_TIMEOUT" not in os.environ:
        settings.init_timeout = _INIT_SECONDS
    return settings


def _name_and_group(folder: Path, run_name: str | None) -> tuple[str, str | None]:
    """Return the run's name, and the group that it shares with the other seeds, if any."""
    if not re.fullmatch(r"seed-\d+", folder.name):
        return run_name or folder.name, None
    group = run_name or folder.resolve().parent.name
    return f"{group}-{folder.name}", group


def _intervals(
    split: str, rollouts: Sequence[Rollout], metrics: Sequence[str | None]
) -> dict[str, float]:
    """Return the ends of the metrics' 95% intervals, overall and at each level."""
    groups = [(split, "", rollouts)]
    for level, group in by_level(rollouts).items():
        if level != "all":
            groups.append((f"{split}_by_level", f"/{level}", group))

    ends = {}
    for prefix, suffix, members in groups:
        for metric, score in estimates(members).items():
            if metric in metrics and score["low"] is not None and score["high"] is not None:
                ends[f"{prefix}_low/{metric}{suffix}"] = score["low"]
                ends[f"{prefix}_high/{metric}{suffix}"] = score["high"]
    return ends
