"""Write one self-contained HTML page that overlays training runs and saved evaluations."""

from collections.abc import Sequence
from pathlib import Path

from guessgym.terminal import say
from guessgym_cli import options
from guessgym_train.runs.dashboards.report import write_report
from guessgym_train.runs.folder import RunFolder


def run(argv: Sequence[str]) -> None:
    """Write the report."""
    parser = options.new_parser("report", __doc__)
    parser.add_argument(
        "runs", nargs="+", type=RunFolder, metavar="RUN", help="a run folder or a saved evaluation"
    )
    parser.add_argument("-o", "--out", type=Path, default=Path("report.html"), metavar="FILE")
    args = parser.parse_args(argv)
    write_report(args.runs, args.out)
    say(f"Wrote {args.out}")
