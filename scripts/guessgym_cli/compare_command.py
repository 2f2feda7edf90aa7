"""The paired difference B - A of two runs, or of evaluations saved with `guessgym eval -s`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.errors import InputError, warn
from guessgym.evaluation.comparison import compare
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import written
from guessgym.rollouts import Rollout
from guessgym.secrets import masked
from guessgym.terminal import print_table
from guessgym_cli import options
from guessgym_train.runs.folder import RunFolder


class _Side(NamedTuple):
    """One of the two evaluations."""

    name: str
    task_arguments: dict[str, Any]
    rollouts: list[Rollout]


def run(argv: Sequence[str]) -> None:
    """Run `guessgym compare`."""
    args = _parse(argv)
    first = _read(args.first)
    second = _read(args.second)
    report = compare(first.rollouts, second.rollouts)
    if report["unpaired"]:
        warn(f"Left out {report['unpaired']} examples that only one evaluation has.")
    if masked(first.task_arguments) != masked(second.task_arguments):
        warn("The task arguments differ, so rewards may not be comparable.")

    if args.json:
        options.print_json(report)
        return
    rows = [
        [metric, f"{difference['a']:.3f}", f"{difference['b']:.3f}", written(difference)]
        for metric, difference in report["metrics"].items()
    ]
    title = f"A is {first.name}, B is {second.name}; {report['paired']} paired examples"
    print_table(title, ["metric", "A", "B", "B - A [95% interval]"], rows)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("compare", __doc__)
    parser.add_argument("first", type=Path, metavar="A")
    parser.add_argument("second", type=Path, metavar="B")
    options.add_json(parser)
    return parser.parse_args(argv)


def _read(path: Path) -> _Side:
    if (path / "run.json").exists():
        return _read_run(path)
    saved = SavedEvaluation(path)
    return _Side(saved.settings["model"], saved.settings["task_arguments"], saved.rollouts())


def _read_run(path: Path) -> _Side:
    """Return the evaluation of the adapter that a run has kept."""
    if not (path / "summary.json").exists():
        raise InputError(f"{path}: not a finished run (summary.json is missing).")
    folder = RunFolder(path)
    return _Side(str(path), folder.read_run().task_arguments, folder.read_kept_stage())
