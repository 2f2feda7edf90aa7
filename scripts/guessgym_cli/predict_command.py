"""Write a table again with a guess added to every row, and its confidence if the run has one."""

import argparse
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from guessgym.errors import InputError
from guessgym.terminal import note, say
from guessgym_cli import options


def run(argv: Sequence[str]) -> int:
    """Label the table, and return the exit status. Bad input is refused before the model loads."""
    args = _parse(argv)
    if args.min_confidence > 1:
        raise InputError(f"--min-confidence is from 0 to 1, not {args.min_confidence:g}.")
    if args.out.exists() and not args.overwrite:
        raise InputError(f"{args.out} exists. Choose another name, or pass --overwrite.")

    # These import PyTorch, for which `--help` should not wait.
    from guessgym_train.predict.guesser import UNCALIBRATED, Guesser, labelled_card
    from guessgym_train.predict.tables import check_output, read_sheet, write_predictions

    card = labelled_card(args.run)
    if args.min_confidence and not card.calibration:
        raise InputError(f"--min-confidence cannot be used. {UNCALIBRATED}")
    sheet = read_sheet(args.source, card, args.text_column, args.encoding)
    check_output(sheet, card, args.out)

    guesser = Guesser.load(args.run, args.device)
    with _sigterm_as_ctrl_c():
        is_written = write_predictions(guesser, sheet, args.out, args.min_confidence)
    if not is_written:
        note(f"error: every row failed, so {args.out} was not written. {sheet.outcome()}")
        return 1
    say(f"Wrote {args.out}. {sheet.outcome()}")
    if not card.calibration:
        note(UNCALIBRATED)
    return 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("predict", __doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run folder or an export")
    add("source", type=Path, metavar="INPUT", help="a table, or for photos also a folder")
    add(
        "-o",
        "--out",
        "--output",
        type=Path,
        required=True,
        help="with the extension of INPUT, or .csv, .tsv, .xlsx, .jsonl or .parquet",
    )
    add("--text-column", metavar="NAME", help="by default the run's own, or text")
    add(
        "--min-confidence",
        type=options.at_least(0, float),
        default=0,
        metavar="P",
        help="leave a guess empty if its confidence is lower",
    )
    add("--encoding", help="of a text file that is not UTF-8, such as cp1250")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    options.add_device(parser)
    return parser.parse_args(argv)


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Let SIGTERM raise as Ctrl-C does, so that a file that is written in part is removed."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
