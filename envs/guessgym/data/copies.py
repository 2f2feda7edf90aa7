"""Fingerprints: short hashes that are equal for a text or a chat and its trivial copies."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

SYSTEM_ROLES = ("system", "developer")

_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff"
    "\U000e0000-\U000e01ef]"
)
_PLAIN_MARKS = str.maketrans("‘’‚‹›“”„«»‐–—−", "'''''\"\"\"\"\"----")
_SPACE_BETWEEN_DIGITS = re.compile(r" (?<=\d )(?=\d)")
# Signs and brackets are not among these, as they tell -5 from 5 and ":)" from ":(".
_OUTER_PUNCTUATION = " .,;:!?¡¿\"'`*•。、「」『』"
_DECIMAL_POINT_FIRST = re.compile(r"[\"'` ]*\.\d")
_BULLET = re.compile(r"- (?![\d.])")
_IN_PARENTHESES = re.compile(r"\([^()]+\)")


def fingerprint(text: str) -> str:
    """Return a short hash of the text that ignores what does not change its meaning.

    Letter case, spacing, Unicode form, invisible characters and outer punctuation are ignored.
    Runs store fingerprints, so whatever changes one also needs a migration.
    """
    return short_hash(_essence(text))


def chat_fingerprint(messages: Sequence[Mapping[str, Any]], with_system: bool = False) -> str:
    """Return the fingerprint of a whole chat. That of one user message is its text's.

    System messages count only `with_system`, since a question that was trained on stays known
    under other instructions.
    """
    turns = [
        (message["role"], _said_in(message))
        for message in messages
        if with_system or message["role"] not in SYSTEM_ROLES
    ]
    if len(turns) == 1 and turns[0][0] == "user":
        return short_hash(turns[0][1])
    return short_hash(json.dumps(turns))


def short_hash(text: str) -> str:
    """Return 16 hexadecimal digits that stand for exactly this text."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


def _essence(text: str) -> str:
    """Return what a text shares with its trivial copies."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text)).translate(_PLAIN_MARKS)
    text = " ".join(text.casefold().split())
    text = _without_outer_punctuation(text) or text
    # Only a space between digits matters: "1 11" is not "11 1".
    return _SPACE_BETWEEN_DIGITS.sub("\t", text).replace(" ", "")


def _without_outer_punctuation(text: str) -> str:
    bare = text.strip(_OUTER_PUNCTUATION)
    if text[:1].isalnum():  # most texts, which need none of the searches below
        return bare
    if _DECIMAL_POINT_FIRST.match(text):
        return f".{bare}"
    if _BULLET.match(bare):
        bare = bare[2:].strip(_OUTER_PUNCTUATION)
    if _IN_PARENTHESES.fullmatch(bare):
        return bare[1:-1].strip(_OUTER_PUNCTUATION)
    return bare


def _said_in(message: Mapping[str, Any]) -> str:
    """Return the essence of a message's text, followed by its photos and its calls."""
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": str(content)}]
    text = " ".join(part["text"] for part in parts if "text" in part)
    others = [part for part in parts if "text" not in part]
    others += [_name_and_arguments(call) for call in message.get("tool_calls") or ()]
    if not others:
        return _essence(text)
    return _essence(text) + json.dumps(others, sort_keys=True, default=str)


def _name_and_arguments(call: Mapping[str, Any]) -> list[object]:
    """Return a call without its id, which is arbitrary."""
    function = call.get("function") or call
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return [function.get("name"), arguments]
