"""One self-contained HTML page for one or more runs and saved evaluations."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from guessgym.calls import shown
from guessgym.evaluation.statistics import written
from guessgym.files import write_atomically
from guessgym_train.runs.dashboards import glossary
from guessgym_train.runs.dashboards.charts import Chart, Series
from guessgym_train.runs.dashboards.subjects import Subject, read_subject
from guessgym_train.runs.folder import RunFolder

# Okabe and Ito chose these so that colour-blind readers can tell them apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_NOT_SHARES = ("reward", "weighted", "hints", "turns")


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    """Write the report of the runs and saved evaluations in `folders`."""
    names = [folder.path.resolve().name for folder in folders]
    if len(set(names)) < len(names):
        names = [str(folder.path) for folder in folders]
    subjects = [
        read_subject(folder, name, colour)
        for folder, name, colour in zip(folders, names, cycle(_COLOURS))
    ]

    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html.jinja").render(
        subjects=subjects,
        terms=_terms(subjects),
        charts=_learning_charts(subjects),
        coverage_chart=_coverage_chart,
        written=written,
        shown=shown,
    )
    write_atomically(out, page)


def _terms(subjects: Sequence[Subject]) -> dict[str, str]:
    """Return the words in the tables of scores, each with its meaning."""
    terms = {}
    for subject in subjects:
        terms[subject.headline] = glossary.headline_meaning(subject.headline)
        for row in subject.score_rows():
            terms[row.title] = glossary.row_meaning(row.title)
        if subject.levels:
            terms[", ".join(subject.levels)] = "Levels: the same score on each kind of example."
        for title in subject.columns:
            terms.setdefault(title, glossary.column_meaning(title))
    return terms


def _learning_charts(subjects: Sequence[Subject]) -> list[Chart]:
    """Return a chart for each headline, for each other metric, and for each run's levels."""
    runs = [subject for subject in subjects if subject.has_curves]
    steps = [point["step"] for run in runs for point in run.history]
    if not steps:
        return []

    lines: dict[str, list[Series]] = {}  # By the title of their chart.
    for subject in subjects:
        metrics = {subject.headline: subject.headline, "reward": "reward", **subject.columns}
        for title, metric in metrics.items():
            if subject.has_curves:
                lines.setdefault(title, []).extend(_curves(subject, metric))
            elif subject.is_evaluation:
                mean = subject.summary["stages"][subject.summary["kept"]][metric]
                level_line = [(min(steps), mean), (max(steps), mean)]
                lines.setdefault(title, []).append(Series(subject.name, subject.colour, level_line))

    charts = [Chart(title, lines[title], is_share=title not in _NOT_SHARES) for title in lines]
    return charts + [_level_chart(run) for run in runs if run.levels]


def _curves(run: Subject, metric: str) -> list[Series]:
    """Return a metric's curve on train rows, and its curve on held-out rows."""
    train = Series(f"{run.name}, in training", run.colour, run.curve(f"train/{metric}"), True)
    # A reply that is sampled among the labels is never malformed, so it says nothing of format.
    free = run.curve(f"train_free/{metric}")
    if free and metric not in (run.headline, "reward"):
        train = Series(f"{run.name}, in training, writing freely", run.colour, free, True)

    split = _held_out_split(run)
    label = "held out" if split == "eval" else split
    return [train, Series(f"{run.name}, {label}", run.colour, run.curve(f"{split}/{metric}"))]


def _held_out_split(run: Subject) -> str:
    return "eval" if run.curve("eval/reward") else "validation"


def _level_chart(run: Subject) -> Chart:
    prefix = f"{_held_out_split(run)}_by_level/{run.headline}"
    lines = [
        Series(level, colour, run.curve(f"{prefix}/{level}"))
        for level, colour in zip(run.levels, cycle(_COLOURS))
    ]
    title = f"{run.name}: held-out {run.headline} by level"
    return Chart(title, lines, is_share=run.headline != "reward")


def _coverage_chart(run: Subject) -> Chart:
    """Return how accuracy rises as more unsure texts are left without a guess."""
    coverage = run.summary["calibration"]["coverage"]
    points = [(point["answered"], point["accuracy"]) for point in coverage]
    return Chart("accuracy", [Series(run.name, run.colour, points)], axis="share answered")
