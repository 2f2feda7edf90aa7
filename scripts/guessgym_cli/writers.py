"""The model that writes descriptions, and the closing report, for describe, levels and guess."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from czech_beer_brand_name.photos.outcome import Outcome
from guessgym.clients.api import OPENROUTER_URL, Chat
from guessgym.data.tables import SUFFIXES
from guessgym.errors import InputError
from guessgym.terminal import note, say
from guessgym_cli import options

# Open weights, reads labels well, and spends no tokens on reasoning.
_API_MODEL = "qwen/qwen3-vl-235b-a22b-instruct"
_LOCAL_MODELS = {
    True: "HuggingFaceTB/SmolVLM-Instruct",
    False: "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


def add_writer(parser: argparse.ArgumentParser, vision: bool) -> None:
    default = f"{_API_MODEL}, or with --local {_LOCAL_MODELS[vision]}"
    parser.add_argument("--model", help=f"default: {default}")
    parser.add_argument("--local", action="store_true", help="run the model here, with no key")
    parser.add_argument("--max-tokens", type=options.at_least(1), metavar="N", help="of a reply")
    parser.add_argument("--keep-brand-names", action="store_true", help="do not mask brands")
    options.add_device(parser)
    options.add_api(parser, concurrency=8)


def add_redo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--redo", action="store_true", help="ask again for the rows that another model wrote"
    )


def open_writer(args: argparse.Namespace, vision: bool) -> tuple[Chat, int]:
    """The model and its token limit, which over an API leaves room for reasoning."""
    if not args.local:
        chat = options.api_chat(
            args, args.model or _API_MODEL, OPENROUTER_URL, "OPENROUTER_API_KEY"
        )
        return chat, args.max_tokens or 2048
    if args.base_url:
        raise InputError("--local and --base-url exclude each other.")
    from guessgym_train.models.local_chat import LocalChat

    return LocalChat(args.model or _LOCAL_MODELS[vision], args.device), args.max_tokens or (
        96 if vision else 40
    )


def require_jsonl(out: Path) -> None:
    if out.suffix.lower() in set(SUFFIXES) - {".jsonl", ".ndjson"}:
        raise InputError(f"{out}: the output is JSONL. Give --out a name ending in .jsonl.")


@contextmanager
def reported(outcome: Outcome, out: object) -> Iterator[None]:
    """Say what was done, also when the work is stopped."""
    finished = False
    try:
        yield
        finished = True
    finally:
        for failure in outcome.failures:
            note(f"failed: {failure}")
        if finished or outcome.written or outcome.updated or outcome.dropped:
            more = "".join(
                f" {sentence.format(count)}"
                for count, sentence in (
                    (outcome.updated, "Updated {} renamed or relabelled rows."),
                    (outcome.dropped, "Dropped {} rows that are no longer in the input."),
                    (outcome.cut, "Cut {} texts that the model did not shorten."),
                )
                if count
            )
            say(
                f"{out}: {outcome.written} rows written, {outcome.kept} already done, "
                f"{len(outcome.failures)} failed. Masked {outcome.masked} brand mentions.{more}"
            )
        if outcome.failures or (outcome.written and not finished):
            note("Finished rows are saved. The same command does the rest.")
