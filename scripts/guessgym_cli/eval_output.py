"""Printing the report of `guessgym eval`."""

from collections.abc import Mapping
from typing import Any

from guessgym.errors import warn
from guessgym.evaluation.statistics import written
from guessgym.terminal import note, print_table, say

Report = Mapping[str, Any]  # As `--json` prints it.

_WEAKEST_LABELS = 10
_COMMONEST_CONFUSIONS = 5
_CELL_WIDTH = 40


def print_report(report: Report) -> None:
    """Print the scores as tables."""
    _print_metrics(report)
    if len(report["levels"]) > 1:
        _print_scores("By level", report["levels"], report["success_metric"])
    if report["baselines"]:
        _print_scores("Baselines", report["baselines"], report["success_metric"])
    if report.get("labels"):
        _print_weakest_labels(report["labels"])
    if report["confusions"]:
        _print_confusions(report["confusions"])

    if report["usage"]:
        counts = [f"{count:,} {name.replace('_', ' ')}" for name, count in report["usage"].items()]
        say(f"This command used {' and '.join(counts)}.")
    if "saved_to" in report:
        say(f"Saved in {report['saved_to']}")


def warn_of_shortfalls(report: Report) -> None:
    """Count the episodes that did not run their course."""
    if report["cut_off"]:
        warn(f"{report['cut_off']} replies were cut off. Raise --max-tokens.")
    if report["refused"]:
        warn(f"{report['refused']} replies were refusals, and are scored as wrong.")
    if report["truncated"]:
        warn(f"Episodes ended at --max-turns, or by the model's context: {report['truncated']}")
    if report["unscored"]:
        warn(
            f"{report['unscored']} episodes are left out, since the prompt is too long for the "
            "model or every reward gave None."
        )
    for message, count in report["error_messages"].items():
        note(f"error: {count} calls failed and are not scored: {message}")


def _print_metrics(report: Report) -> None:
    rows = [[name, written(estimate)] for name, estimate in report["metrics"].items()]
    rows += [[f"pass@{k}", written(estimate)] for k, estimate in report["pass_at_k"].items()]
    if report.get("macro_f1") is not None:
        rows.append(["macro F1", f"{report['macro_f1']:.3f}"])
    title = "{model} on {task}: {rollouts} rollouts, {errors} errors".format_map(report)
    print_table(title, ["metric", "mean [95% interval]"], rows)


def _print_scores(title: str, scores_by_name: Mapping[str, Any], headline: str) -> None:
    metrics = list(dict.fromkeys([headline, "reward"]))
    rows = [
        [name, *(written(scores[metric]) for metric in metrics)]
        for name, scores in scores_by_name.items()
    ]
    print_table(title, ["", *metrics], rows)


def _print_weakest_labels(labels: Mapping[str, Any]) -> None:
    measures = ["precision", "recall", "f1"]
    rows = []
    for label in sorted(labels, key=lambda label: labels[label]["f1"])[:_WEAKEST_LABELS]:
        figures = [f"{labels[label][measure]:.2f}" for measure in measures]
        rows.append([label[:_CELL_WIDTH], *figures, labels[label]["support"]])
    print_table("Weakest labels (--json has all)", ["label", *measures, "examples"], rows)


def _print_confusions(confusions: list[dict[str, Any]]) -> None:
    rows = [
        [each["answer"][:_CELL_WIDTH], each["guess"][:_CELL_WIDTH] or "(no answer)", each["count"]]
        for each in confusions[:_COMMONEST_CONFUSIONS]
    ]
    print_table("Commonest confusions", ["answer", "guess", "times"], rows)
