"""What a report is about: finished runs and saved evaluations, read into one form."""

import json
from dataclasses import dataclass, field
from statistics import fmean

from guessgym.errors import InputError
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import Estimate, LabelReport, by_label, confusions
from guessgym.rollouts import Rollout
from guessgym_train.runs.dashboards.charts import Point, Scale
from guessgym_train.runs.dashboards.replies import ShownEpisode, shown_episode
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.summary import Summary, row_titles, scores, side_columns
from guessgym_train.runs.verdict import verdict

_EVALUATION = "evaluation"  # The one stage of a saved evaluation.
_MOST_CONFUSIONS = 12
_MOST_EPISODES = 2000


@dataclass(frozen=True)
class ScoreRow:
    """A stage or a baseline in the table of scores."""

    title: str
    is_baseline: bool
    is_kept: bool
    score: Estimate  # Of the headline.
    levels: dict[str, float]  # The headline at each level.
    columns: dict[str, float]  # The other metrics, by their titles.


@dataclass(frozen=True)
class Subject:
    """A run or a saved evaluation. Its `rollouts` are those of the stage that was kept."""

    name: str
    colour: str
    summary: Summary
    rollouts: list[Rollout]
    format_metric: str | None
    has_labels: bool
    history: list[dict[str, float]] = field(default_factory=list)
    verdict: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        """Return the metric that its score leads with."""
        return str(self.summary["success_metric"])

    @property
    def is_evaluation(self) -> bool:
        """Return whether it is a saved evaluation, and not a run."""
        return bool(self.summary["kept"] == _EVALUATION)

    @property
    def has_curves(self) -> bool:
        """Return whether GRPO ran. The two or three points of any other run are no curve."""
        return "grpo" in self.summary["stages"]

    @property
    def kept_title(self) -> str:
        """Return the title of the stage that was kept."""
        return row_titles(self.summary).get(self.summary["kept"], "base")

    @property
    def levels(self) -> list[str]:
        """Return the names of its levels, if it has several kinds of example."""
        return [level for level in self.summary["levels"][self.summary["kept"]] if level != "all"]

    @property
    def columns(self) -> dict[str, str]:
        """Return the metrics that are shown beside the headline, by their titles."""
        return side_columns(self.summary, self.format_metric)

    def score_rows(self) -> list[ScoreRow]:
        """Return a row for each stage that ran, and then for each baseline."""
        all_scores = self.summary["intervals"] | self.summary["baselines"]
        rows = []
        for name, title in row_titles(self.summary).items():
            found = all_scores[name]
            if self.headline not in found:
                continue
            levels = self.summary["levels"].get(name, {})
            columns = {shown: metric for shown, metric in self.columns.items() if metric in found}
            row = ScoreRow(
                title=title,
                is_baseline=name in self.summary["baselines"],
                is_kept=name == self.summary["kept"] and not self.is_evaluation,
                score=found[self.headline],
                levels={level: means[self.headline] for level, means in levels.items()},
                columns={shown: found[metric]["mean"] for shown, metric in columns.items()},
            )
            rows.append(row)
        return rows

    def bar_scale(self) -> Scale:
        """Return the range of the bars, which holds every score with its interval."""
        values = [] if self.headline == "reward" else [1.0]
        for row in self.score_rows():
            ends = (row.score["low"], row.score["mean"], row.score["high"])
            values += [end for end in ends if end is not None]
        return Scale.holding(values)

    def curve(self, key: str) -> list[Point]:
        """Return the steps at which the run logged `key`, each with its value."""
        return [(point["step"], point[key]) for point in self.history if key in point]

    def confusions(self) -> list[tuple[tuple[str, str], int]]:
        """Return the commonest pairs of a label and a wrong guess, each with its count."""
        if not self.has_labels:
            return []
        return confusions(self.rollouts, self.headline).most_common(_MOST_CONFUSIONS)

    def label_scores(self) -> LabelReport:
        """Return each label's precision and recall."""
        return by_label(self.rollouts if self.has_labels else [])

    def episodes(self) -> list[ShownEpisode]:
        """Return as many of the held-out episodes as a page can show."""
        mean_reward = fmean(rollout.reward for rollout in self.rollouts)
        first = self.rollouts[:_MOST_EPISODES]
        return [shown_episode(rollout, self.headline, mean_reward) for rollout in first]


def read_subject(folder: RunFolder, name: str, colour: str) -> Subject:
    """Read the finished run or the saved evaluation in a folder."""
    if folder.has("summary.json"):
        return _read_run(folder, name, colour)
    if folder.has("evaluation.json"):
        return _read_evaluation(SavedEvaluation(folder.path), name, colour)
    raise InputError(
        f"{folder.path}: not a finished run (summary.json is missing), nor a saved evaluation."
    )


def _read_run(folder: RunFolder, name: str, colour: str) -> Subject:
    record = folder.read_run()
    summary = folder.read("summary.json")
    stages = folder.read_stages()
    return Subject(
        name=name,
        colour=colour,
        summary=summary,
        rollouts=stages[summary["kept"]],
        format_metric=record.format_metric,
        has_labels=bool(record.candidates),
        history=folder.read("history.json")["history"],
        verdict=verdict(summary, stages),
    )


def _read_evaluation(saved: SavedEvaluation, name: str, colour: str) -> Subject:
    """Read an evaluation as a run with one stage."""
    file = saved.folder / "report.json"
    rollouts = saved.rollouts()
    if not (file.exists() and rollouts):
        raise InputError(f"{saved.folder}: the evaluation has not ended. Its command resumes it.")

    report = json.loads(file.read_bytes())
    settings = saved.settings
    summary = {
        **scores({_EVALUATION: rollouts}, {}, _EVALUATION, report["success_metric"], False),
        "baselines": report["baselines"],
        "env_id": settings["task"],
        "data_hash": settings["data_hash"],
        "config": {"model_name_or_path": settings["model"]},
        "eval_examples": len({rollout.id for rollout in rollouts}),
        "split": settings.get("split", "eval"),
    }
    format_metrics = (metric for metric in rollouts[0].metrics if metric.startswith("format"))
    return Subject(
        name=name,
        colour=colour,
        summary=summary,
        rollouts=rollouts,
        format_metric=next(format_metrics, None),
        has_labels="labels" in report,
    )
