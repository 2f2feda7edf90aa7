"""Add short, brief and optionally minimal descriptions to the rows of a beer dataset."""

from collections.abc import Sequence
from pathlib import Path

from czech_beer_brand_name.photos.levels import LevelWriter
from czech_beer_brand_name.photos.outcome import Outcome
from guessgym_cli import options, writers


def run(argv: Sequence[str]) -> int:
    parser = options.new_parser("levels", __doc__)
    parser.add_argument("--in", dest="source", type=Path, required=True, metavar="FILE")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="JSONL; may equal --in"
    )
    parser.add_argument("--num-levels", type=int, choices=[3, 4], default=3, help="4 adds minimal")
    writers.add_redo(parser)
    writers.add_writer(parser, vision=False)
    args = parser.parse_args(argv)
    writers.require_jsonl(args.out)
    outcome = Outcome()
    writer = LevelWriter(args.source, args.out, args.num_levels, not args.keep_brand_names, outcome)
    chat, max_tokens = writers.open_writer(args, vision=False)
    with writers.reported(outcome, args.out):
        # Asking again is quick over an API, and slow on a CPU.
        writer.run(chat, max_tokens, attempts=1 if args.local else 3, redo=args.redo)
    return int(bool(outcome.failures))
