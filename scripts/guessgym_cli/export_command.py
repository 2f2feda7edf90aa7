"""Merge a run's adapter into a plain transformers model, or into a GGUF file for Ollama."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from guessgym.errors import InputError
from guessgym.terminal import say
from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    """Run the command."""
    args = _parse(argv)
    if args.out.suffix.lower() == ".gguf":
        _export_gguf(args)
    else:
        _export_folder(args)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = options.new_parser("export", __doc__)
    add = parser.add_argument
    add("run", metavar="RUN_DIR")
    add("out", type=Path, metavar="OUT", help="a new folder, or a file that ends in .gguf")
    add("--with-prompt", action="store_true", help="build the task's prompt into the chat template")
    add("--dtype", choices=["float32", "bfloat16"], help="of a folder; default: float32")
    add("--quantize", type=str.lower, choices=["f16", "q8_0"], help="of a GGUF file; default: f16")
    add("--ollama", metavar="NAME", help="also add the GGUF file to Ollama, under this name")
    options.add_trust(parser)
    return parser.parse_args(argv)


def _export_folder(args: argparse.Namespace) -> None:
    if args.quantize or args.ollama is not None:
        raise InputError(f"--quantize and --ollama need a GGUF file, such as {args.out}.gguf.")

    from guessgym_train.runs.export import export

    export(args.run, args.out, args.dtype or "float32", args.with_prompt, args.trust)
    say(f"Wrote {args.out}")


def _export_gguf(args: argparse.Namespace) -> None:
    if args.dtype:
        raise InputError("--dtype is for a folder. A GGUF file takes --quantize.")

    from guessgym_train.runs.export import ollama
    from guessgym_train.runs.export.gguf_file import export_gguf

    if args.ollama is not None:
        ollama.require_ollama()
    modelfile = export_gguf(args.run, args.out, args.quantize or "f16", args.with_prompt)
    say(f"Wrote {args.out} and {modelfile}")
    if args.ollama is not None:
        ollama.create(args.ollama, modelfile)
        say(f"Ollama now serves it as {args.ollama}")
