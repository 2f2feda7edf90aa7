"""The paired difference B - A of two evaluations saved with `guessgym eval -s`."""

from collections.abc import Sequence
from pathlib import Path

from guessgym.errors import warn
from guessgym.evaluation.comparison import compare
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import written
from guessgym.terminal import print_table
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    parser = options.new_parser("compare", __doc__)
    parser.add_argument("first", type=Path, metavar="A")
    parser.add_argument("second", type=Path, metavar="B")
    options.add_json(parser)
    args = parser.parse_args(argv)
    first, second = SavedEvaluation(args.first), SavedEvaluation(args.second)
    report = compare(first.rollouts(), second.rollouts())
    if report["unpaired"]:
        warn(f"Left out {report['unpaired']} examples that only one evaluation has.")
    if first.settings["task_arguments"] != second.settings["task_arguments"]:
        warn("The task arguments differ, so rewards may not be comparable.")
    if args.json:
        options.print_json(report)
        return
    print_table(
        f"A is {first.settings['model']}, B is {second.settings['model']}; "
        f"{report['paired']} paired examples",
        ["metric", "A", "B", "B - A [95% interval]"],
        [[n, f"{m['a']:.3f}", f"{m['b']:.3f}", written(m)] for n, m in report["metrics"].items()],
    )
