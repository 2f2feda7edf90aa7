"""Add short, brief and optionally minimal descriptions to the rows of a beer dataset."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from czech_beer_brand_name.photos.levels import LevelWriter
from czech_beer_brand_name.photos.outcome import Outcome
from guessgym_cli import options, writers


def run(argv: Sequence[str]) -> int:
    """Run the command, and return 1 if any row failed."""
    args = _parse(argv)
    writers.require_jsonl(args.out)
    outcome = Outcome()
    masking = not args.keep_brand_names
    writer = LevelWriter(args.source, args.out, args.num_levels, masking, outcome, args.encoding)
    chat, max_tokens = writers.open_writer(args, vision=False)
    attempts = 1 if args.local else 3  # asking again is quick over an API, and slow on a CPU
    with writers.reported(outcome, args.out):
        writer.run(chat, max_tokens, attempts, args.redo)
    return 1 if outcome.failures else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("levels", __doc__)
    add = parser.add_argument
    add("--in", dest="source", type=Path, required=True, metavar="FILE")
    add("--encoding", help="of that file, if it is not UTF-8, such as cp1250")
    add("--out", type=Path, required=True, metavar="FILE", help="JSONL; may equal --in")
    add("--num-levels", type=int, choices=[3, 4], default=3, help="4 adds minimal")
    writers.add_redo(parser)
    writers.add_writer(parser, vision=False)
    return parser.parse_args(argv)
