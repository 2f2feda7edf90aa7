"""What describe, levels and guess share: the model that writes descriptions, and the report."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from czech_beer_brand_name.photos.outcome import Outcome
from guessgym.clients.api import OPENROUTER_URL, Chat
from guessgym.data.tables import SUFFIXES
from guessgym.errors import InputError
from guessgym.terminal import note, say
from guessgym_cli import options


class _Defaults(NamedTuple):
    """A model, and the limit on the tokens of its replies."""

    model: str
    max_tokens: int


# This model has open weights, reads labels well, and spends no tokens on reasoning. The limit
# leaves room for one that does.
_API = _Defaults("qwen/qwen3-vl-235b-a22b-instruct", 2048)
_LOCAL_VISION = _Defaults("HuggingFaceTB/SmolVLM-Instruct", 96)
_LOCAL_TEXT = _Defaults("HuggingFaceTB/SmolLM2-1.7B-Instruct", 40)


def add_writer(parser: argparse.ArgumentParser, vision: bool) -> None:
    """Add the flags that choose a model, which with `vision` must take photos."""
    local = _LOCAL_VISION if vision else _LOCAL_TEXT
    default = f"{_API.model}, or with --local {local.model}"
    parser.add_argument("--model", help=f"default: {default}")
    parser.add_argument("--local", action="store_true", help="run the model here, with no key")
    parser.add_argument("--max-tokens", type=options.at_least(1), metavar="N", help="of a reply")
    parser.add_argument("--keep-brand-names", action="store_true", help="do not mask brands")
    options.add_device(parser)
    options.add_api(parser, concurrency=8)


def add_redo(parser: argparse.ArgumentParser) -> None:
    """Add the flag `--redo`."""
    parser.add_argument(
        "--redo", action="store_true", help="ask again for the rows that another model wrote"
    )


def open_writer(args: argparse.Namespace, vision: bool) -> tuple[Chat, int]:
    """Return the model that the flags choose, and its token limit."""
    if not args.local:
        model = args.model or _API.model
        chat = options.api_chat(args, model, OPENROUTER_URL, "OPENROUTER_API_KEY")
        return chat, args.max_tokens or _API.max_tokens
    if args.base_url:
        raise InputError("--local and --base-url exclude each other.")
    # This imports torch, which the use of an API does not need.
    from guessgym_train.models.local_chat import LocalChat

    local = _LOCAL_VISION if vision else _LOCAL_TEXT
    chat = LocalChat(args.model or local.model, args.device)
    return chat, args.max_tokens or local.max_tokens


def require_jsonl(out: Path) -> None:
    """Refuse an output file whose name says that it is a table of another format."""
    other_formats = set(SUFFIXES) - {".jsonl", ".ndjson"}
    if out.suffix.lower() in other_formats:
        raise InputError(f"{out}: the output is JSONL. Give --out a name ending in .jsonl.")


@contextmanager
def reported(outcome: Outcome, out: Path) -> Iterator[None]:
    """Say at the end what was done to `out`, also when the work is stopped."""
    finished = False
    try:
        yield
        finished = True
    finally:
        for failure in outcome.failures:
            note(f"failed: {failure}")
        if finished or outcome.written or outcome.updated or outcome.dropped:
            say(f"{out}: {_summary(outcome)}")
        if outcome.failures or (outcome.written and not finished):
            note("Finished rows are saved. The same command does the rest.")


def _summary(outcome: Outcome) -> str:
    failed = len(outcome.failures)
    sentences = [
        f"{outcome.written} rows written, {outcome.kept} already done, {failed} failed.",
        f"Masked {outcome.masked} brand mentions.",
    ]
    if outcome.updated:
        sentences.append(f"Updated {outcome.updated} renamed or relabelled rows.")
    if outcome.dropped:
        sentences.append(f"Dropped {outcome.dropped} rows that are no longer in the input.")
    if outcome.cut:
        sentences.append(f"Cut {outcome.cut} texts that the model did not shorten.")
    return " ".join(sentences)
