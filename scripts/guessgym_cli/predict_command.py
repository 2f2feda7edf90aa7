"""Write a table again with a guess and its confidence added to every row."""

import signal
from collections.abc import Sequence
from pathlib import Path

from guessgym.errors import InputError, warn
from guessgym.terminal import note, say
from guessgym_cli import options


def run(argv: Sequence[str]) -> int:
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
    add("--min-confidence", type=options.at_least(0, float), default=0, metavar="P")
    add("--encoding", help="of a text file, such as iso8859-2")
    add("--overwrite", action="store_true", help="replace the output if it exists")
    options.add_device(parser)
    args = parser.parse_args(argv)
    if args.min_confidence > 1:
        raise InputError(f"--min-confidence is from 0 to 1, not {args.min_confidence:g}.")
    if args.out.exists() and not args.overwrite:
        raise InputError(f"{args.out} exists. Choose another name, or pass --overwrite.")

    from guessgym_train.predict.guesser import UNCALIBRATED, Guesser, labelled_card
    from guessgym_train.predict.tables import check_output, read_sheet, write_predictions

    card = labelled_card(args.run)
    sheet = read_sheet(args.source, card, args.text_column, args.encoding)
    check_output(sheet, card, args.out)
    if not card.calibration:
        warn(UNCALIBRATED)
    guesser = Guesser.load(args.run, args.device)
    # SIGTERM stops as Ctrl-C does, so that a file written in part is removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        written = write_predictions(guesser, sheet, args.out, args.min_confidence)
    finally:
        signal.signal(signal.SIGTERM, before)
    if not written:
        note(f"error: every row failed, so {args.out} was not written. {sheet.outcome()}")
        return 1
    say(f"Wrote {args.out}. {sheet.outcome()}")
    return 0
