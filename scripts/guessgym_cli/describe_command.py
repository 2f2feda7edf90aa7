"""Have a vision model describe each bottle photo, and write the rows of a beer dataset."""

from collections.abc import Sequence
from pathlib import Path

from czech_beer_brand_name.photos.describe import Describer
from czech_beer_brand_name.photos.outcome import Outcome
from czech_beer_brand_name.photos.sources import find_photos
from guessgym_cli import options, writers


def run(argv: Sequence[str]) -> int:
    parser = options.new_parser("describe", __doc__)
    parser.add_argument("--images-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--labels-jsonl", type=Path, metavar="FILE", help="else brands come from file names"
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="JSONL; it is continued"
    )
    parser.add_argument(
        "--prune", action="store_true", help="drop rows whose photo is gone or no longer listed"
    )
    writers.add_redo(parser)
    writers.add_writer(parser, vision=True)
    args = parser.parse_args(argv)
    writers.require_jsonl(args.out)
    photos = find_photos(args.images_dir, args.labels_jsonl)
    chat, max_tokens = writers.open_writer(args, vision=True)
    outcome = Outcome()
    describer = Describer(args.images_dir, photos, args.out, not args.keep_brand_names, outcome)
    with writers.reported(outcome, args.out):
        describer.run(chat, max_tokens, args.redo, args.prune)
    return int(bool(outcome.failures))
