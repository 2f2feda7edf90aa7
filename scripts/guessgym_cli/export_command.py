"""Merge a run's adapter into a plain transformers model, with a model card."""

from collections.abc import Sequence
from pathlib import Path

from guessgym.terminal import say
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    parser = options.new_parser("export", __doc__)
    parser.add_argument("run", metavar="RUN_DIR")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="bfloat16 rounds the update",
    )
    parser.add_argument(
        "--with-prompt", action="store_true", help="build the task's prompt into the chat template"
    )
    options.add_trust(parser)
    args = parser.parse_args(argv)

    from guessgym_train.runs.export import export

    export(args.run, args.out, args.dtype, args.with_prompt, args.trust)
    say(f"Wrote {args.out}")
