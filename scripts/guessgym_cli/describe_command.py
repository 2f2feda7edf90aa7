"""Have a vision model describe each bottle photo, and write the rows of a beer dataset."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from czech_beer_brand_name.photos.describe import Describer
from czech_beer_brand_name.photos.outcome import Outcome
from czech_beer_brand_name.photos.sources import find_photos
from guessgym_cli import options, writers


def run(argv: Sequence[str]) -> int:
    """Run the command, and return 1 if any photo failed."""
    args = _parse(argv)
    writers.require_jsonl(args.out)
    photos = find_photos(args.images_dir, args.labels_jsonl, args.encoding)
    chat, max_tokens = writers.open_writer(args, vision=True)
    outcome = Outcome()
    masking = not args.keep_brand_names
    describer = Describer(args.images_dir, photos, args.out, masking, outcome)
    with writers.reported(outcome, args.out):
        describer.run(chat, max_tokens, args.redo, args.prune)
    return 1 if outcome.failures else 0


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("describe", __doc__)
    add = parser.add_argument
    add("--images-dir", type=Path, required=True, metavar="DIR")
    add("--labels-jsonl", type=Path, metavar="FILE", help="else brands come from file names")
    add("--encoding", help="of that file, if it is not UTF-8, such as cp1250")
    add("--out", type=Path, required=True, metavar="FILE", help="JSONL; it is continued")
    add("--prune", action="store_true", help="drop rows whose photo is gone or no longer listed")
    writers.add_redo(parser)
    writers.add_writer(parser, vision=True)
    return parser.parse_args(argv)
