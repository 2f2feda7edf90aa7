"""One self-contained HTML page for one or more runs and saved evaluations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from guessgym.calls import shown
from guessgym.errors import InputError
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import LabelReport, by_label, confusions, curve_point, written
from guessgym.files import write_atomically
from guessgym.rollouts import Rollout
from guessgym_train.runs.dashboards.charts import Chart, Series
from guessgym_train.runs.folder import STAGES, RunFolder
from guessgym_train.runs.summary import row_titles, scores, side_columns
from guessgym_train.runs.verdict import verdict

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
_CONFUSIONS = 12
_REPLIES = 2000
_EVALUATION = "evaluation"  # the one stage of a saved evaluation


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    format_metric: str | None
    summary: dict[str, Any]
    history: list[dict[str, float]]
    rollouts: list[Rollout]  # of the stage that was kept
    verdict: list[str]
    has_labels: bool

    @property
    def metric(self) -> str:
        return str(self.summary["success_metric"])

    @property
    def levels(self) -> list[str]:
        return [level for level in next(iter(self.summary["levels"].values())) if level != "all"]

    @property
    def last_stage(self) -> str:
        return str(list(self.summary["intervals"])[-1])

    @property
    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        return confusions(self.rollouts, self.metric).most_common(_CONFUSIONS)

    @property
    def columns(self) -> dict[str, str]:
        return side_columns(self.summary, self.format_metric)

    @property
    def by_label(self) -> LabelReport:
        return by_label(self.rollouts if self.has_labels else [])

    @property
    def coverage_chart(self) -> Chart:
        points = [(p["answered"], p["accuracy"]) for p in self.summary["calibration"]["coverage"]]
        return Chart("accuracy", [Series(self.name, self.colour, points)], "share answered")

    def points(self, key: str) -> list[tuple[float, float]]:
        return [(point["step"], point[key]) for point in self.history if key in point]

    def curves(self, name: str, free: bool = False) -> list[Series]:
        """With `free`, train is shown decoding freely: among candidates it is never malformed."""
        if self.last_stage not in ("grpo", _EVALUATION):  # its two or three points are no curve
            return []
        train = "train_free" if free and self.points(f"train_free/{name}") else "train"
        return [
            Series(f"{self.name} {split}", self.colour, self.points(f"{split}/{name}"), faint)
            for split, faint in ((train, True), (self.held_out, False))
        ]

    @property
    def held_out(self) -> str:
        return "eval" if self.points("eval/reward") else "validation"


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    runs = [_load(*run) for run in zip(folders, names, cycle(_COLOURS))]
    steps = [
        point["step"] for run in runs for point in run.history if "grpo" in run.summary["stages"]
    ]
    for run in runs:  # a saved evaluation is a level line
        if steps and run.last_stage == _EVALUATION:
            point = curve_point("eval", run.rollouts)
            run.history.extend({"step": step, **point} for step in (min(steps), max(steps)))
    metrics = ", ".join(dict.fromkeys(run.metric for run in runs))
    charts = [
        Chart(metrics, [line for run in runs for line in run.curves(run.metric)]),
        Chart("reward", [line for run in runs for line in run.curves("reward")]),
        *(
            Chart(title, [s for run in runs for s in run.curves(run.columns.get(title, ""), True)])
            for title in dict.fromkeys(title for run in runs for title in run.columns)
            if title != "reward"
        ),
        *(_level_chart(run) for run in runs if run.levels and run.last_stage == "grpo"),
    ]
    templates = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("report.html.jinja").render(
        runs=runs,
        charts=charts if steps else [],
        stages=STAGES | {_EVALUATION: _EVALUATION},
        written=written,
        row_titles=row_titles,
        shown=shown,
        most_replies=_REPLIES,
    )
    write_atomically(out, page)


def _level_chart(run: _Run) -> Chart:
    lines = [
        Series(level, colour, run.points(f"{run.held_out}_by_level/{run.metric}/{level}"))
        for level, colour in zip(run.levels, cycle(_COLOURS))
    ]
    return Chart(f"{run.name}: held-out {run.metric} by level", lines)


def _load(folder: RunFolder, name: str, colour: str) -> _Run:
    if not (folder.path / "summary.json").exists():
        if (folder.path / "evaluation.json").exists():
            return _load_evaluation(SavedEvaluation(folder.path), name, colour)
        raise InputError(
            f"{folder.path}: not a finished run (summary.json is missing), nor a saved evaluation."
        )
    run = folder.read_run()
    summary = folder.read("summary.json")
    stages = folder.read_stages()
    return _Run(
        name,
        colour,
        run.format_metric,
        summary,
        folder.read("history.json")["history"],
        stages[summary["kept"]],
        verdict(summary, stages),
        bool(run.candidates),
    )


def _load_evaluation(saved: SavedEvaluation, name: str, colour: str) -> _Run:
    file, rollouts, settings = saved.folder / "report.json", saved.rollouts(), saved.settings
    if not (file.exists() and rollouts):
        raise InputError(f"{saved.folder}: the evaluation has not ended. Its command resumes it.")
    report = json.loads(file.read_bytes())
    summary = scores({_EVALUATION: rollouts}, {}, _EVALUATION, report["success_metric"], False) | {
        **{key: report[key] for key in ("success_metric", "baselines")},
        "env_id": settings["task"],
        "data_hash": settings["data_hash"],
        "config": {"model_name_or_path": settings["model"]},
        "eval_examples": len({rollout.id for rollout in rollouts}),
        "split": settings.get("split", "eval"),
    }
    form = next((metric for metric in rollouts[0].metrics if metric.startswith("format")), None)
    return _Run(name, colour, form, summary, [], rollouts, [], "labels" in report)
