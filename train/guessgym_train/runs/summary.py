"""The scores in `summary.json`, and their table."""

from collections.abc import Mapping, Sequence
from typing import Any

from guessgym.adapters.tasks import NAMES_A_LABEL
from guessgym.evaluation.statistics import by_label, by_level, estimates, means, written
from guessgym.rollouts import Rollout, as_scored
from guessgym.terminal import print_table, say
from guessgym_train.runs.folder import STAGES

Played = Mapping[str, Sequence[Rollout]]  # The rollouts of stages or of baselines, by name.
Summary = Mapping[str, Any]  # docs/formats.md lists its keys, and `train` returns it.


def scores(
    stages: Played, baselines: Played, kept: str, headline: str, has_labels: bool
) -> dict[str, Any]:
    """Return the part of a summary that follows from held-out rollouts."""
    stages = {name: as_scored(rollouts, headline) for name, rollouts in stages.items()}
    baselines = {name: as_scored(rollouts, headline) for name, rollouts in baselines.items()}
    return {
        "success_metric": headline,
        "kept": kept,
        "stages": {name: means(rollouts) for name, rollouts in stages.items()},
        "intervals": {name: estimates(rollouts) for name, rollouts in stages.items()},
        "levels": {name: _by_level(rollouts) for name, rollouts in (stages | baselines).items()},
        "baselines": {name: estimates(played) for name, played in baselines.items() if played},
        **by_label(stages[kept] if has_labels else []),
        "truncated": sum(rollout.truncated for rollout in stages[kept]),
    }


def _by_level(rollouts: Sequence[Rollout]) -> dict[str, dict[str, float]]:
    return {level: means(group) for level, group in by_level(rollouts).items()}


def row_titles(summary: Summary) -> dict[str, str]:
    """Return the titles of the stages that ran, and of the baselines."""
    titles = {name: STAGES.get(name, name) for name in summary["intervals"]}
    if not summary["config"].get("format_warmup_steps"):
        titles.pop("warmup", None)  # It is stored all the same, as a copy of the base.
    if summary["config"].get("init_adapter"):
        titles["base"] = "first adapter"
    return titles | {name: name for name in summary["baselines"]}


def side_columns(summary: Summary, format_metric: str | None) -> dict[str, str]:
    """Return the metrics that are shown beside the headline, by their titles."""
    headline = summary["success_metric"]
    measured = summary["stages"][summary["kept"]]
    columns = {}
    if format_metric:
        columns["format"] = format_metric
    if "hints" in measured:
        columns["weighted"] = f"{headline}_weighted"
    columns |= {name: name for name in (NAMES_A_LABEL, "hints", "turns", "reward")}
    return {title: name for title, name in columns.items() if name in measured and name != headline}


def print_scores(summary: Summary, format_metric: str | None) -> None:
    """Print a row for each stage and each baseline."""
    headline = summary["success_metric"]
    levels = [level for level in summary["levels"]["base"] if level != "all"]
    columns = side_columns(summary, format_metric)
    titles = row_titles(summary)

    rows = []
    for name, intervals in (summary["intervals"] | summary["baselines"]).items():
        if not intervals or name not in titles:
            continue
        of_levels = summary["levels"][name]
        row = [titles[name], written(intervals[headline])]
        for level in levels:
            row.append(f"{of_levels[level][headline]:.2f}" if level in of_levels else "")
        for metric in columns.values():
            row.append(f"{intervals[metric]['mean']:.3f}" if metric in intervals else "")
        rows.append(row)
    if rows:
        title = f"\n{headline} on {summary['eval_examples']} held-out examples, greedy decoding"
        print_table(title, ["", "all [95% interval]", *levels, *columns], rows)


def print_footnotes(summary: Summary) -> None:
    """Print the figures that have no place in the table."""
    headline = summary["success_metric"]
    if summary.get("unconstrained"):
        score = summary["unconstrained"][headline]
        say(f"Without constrained decoding, as a server may run it, {headline} is {score:.3f}.")
    if summary["macro_f1"] is not None:
        say(f"Macro F1: {summary['macro_f1']:.3f}")
    calibration = summary["calibration"]
    if calibration and calibration["error"] is not None:
        say(
            f"Confidence is fitted on {calibration['rows']} train rows. "
            f"Calibration error on eval: {calibration['error']:.3f}"
        )
    if summary["truncated"]:
        say(f"Episodes ended at --max_turns, or by the model's context: {summary['truncated']}")
