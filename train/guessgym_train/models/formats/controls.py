"""Keeping a model's control tokens apart from text that only spells one."""

import re
from collections.abc import Iterable
from typing import TypeVar, cast

from transformers import PreTrainedTokenizerBase

from guessgym_train.engine.base import Tokens
from guessgym_train.models.formats.reasoning import END_THINK, THINK

Json = TypeVar("Json")

# Text is encoded in pieces where this noncharacter stands, so no token can reach across it.
_SEAM = "\U0010fffe"
# A template that writes a list as Python does escapes it.
_SEAM_AS_RENDERED = re.compile(f"{_SEAM}|{re.escape(ascii(_SEAM)[1:-1])}")
_XML_TAG = re.compile(r"</?([\w.:-]+)>")


class Marks:
    """A set of texts that mean something to a model, such as those of its control tokens."""

    def __init__(self, texts: Iterable[str]) -> None:
        longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escaped(self, value: Json) -> Json:
        """Put a seam into each mark in a text or in JSON, so that `encode` leaves it plain text."""
        if isinstance(value, str):
            return cast(Json, self._pattern.sub(_with_seam, value))
        if isinstance(value, list):
            return cast(Json, [self.escaped(item) for item in value])
        if isinstance(value, dict):
            return cast(
                Json, {self.escaped(key): self.escaped(item) for key, item in value.items()}
            )
        return value

    def removed_from(self, text: str) -> str:
        """Return the text without these marks."""
        return self._pattern.sub("", text)


def encode(tokenizer: PreTrainedTokenizerBase, text: str) -> Tokens:
    """Return the tokens of a text that may have seams."""
    text = text.encode(errors="replace").decode()  # half of a surrogate pair has no token
    tokens: list[int] = []
    for piece in _SEAM_AS_RENDERED.split(text):
        tokens += tokenizer.encode(piece, add_special_tokens=False, verbose=False)
    return tuple(tokens)


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Return the special tokens, but for pairs of tags such as <think>, which replies may hold."""
    added = tokenizer.added_tokens_decoder
    special = {token: each.content for token, each in added.items() if each.special}
    framing = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    possible_tags = {THINK, END_THINK, *special.values()} - framing
    return {token: text for token, text in special.items() if not _is_paired(text, possible_tags)}


def _is_paired(text: str, possible_tags: set[str]) -> bool:
    tag = _XML_TAG.fullmatch(text)
    return tag is not None and {f"<{tag[1]}>", f"</{tag[1]}>"} <= possible_tags


def _with_seam(mark: re.Match[str]) -> str:
    return mark[0][0] + _SEAM + mark[0][1:]
