"""Varying the values that demos copy from their prompts, so that copying is what is learned.

From two dozen names, a small model learns those names, and then misspells a new one.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from guessgym.calls import calls_of
from guessgym.task import Messages, text_of
from guessgym_train.settings.imitation import FEW_DEMOS

_LEAST_VALUES = 4  # So many must show a field to be copied.
_SWAPPED_SHARE = 0.75  # It falls with many demos, whose own values vary enough and carry meaning.
_STRUCTURE_OF_A_MESSAGE = ("role", "type", "id", "tool_call_id", "name")
_WORD = re.compile(r"[^\W\d_]{2,}")
_TOKEN_THAT_IS_A_WORD = re.compile(r" [A-Za-z][a-z]{3,}")


class _Value(NamedTuple):
    """A text that the assistant gives as a call's argument, or in a field of a JSON reply."""

    field: str
    text: str
    is_copied: bool  # It stands word for word in what the assistant was told before.


class CopiedValues:
    """It finds the fields whose values all demos copy, and gives them other words."""

    def __init__(
        self, chats: Sequence[Messages], tokenizer: PreTrainedTokenizerBase, schemas: object = ()
    ) -> None:
        """A field is left alone if `schemas`, of tools or of replies, list its values."""
        listed = set(_listed_values(schemas))
        copied_by_field: dict[str, list[bool]] = defaultdict(list)
        for chat in chats:
            for value in _values(chat):
                copied_by_field[value.field].append(value.is_copied and value.text not in listed)
        self.fields = {
            field
            for field, copied in copied_by_field.items()
            if len(copied) >= _LEAST_VALUES and all(copied)
        }

        self._share = _SWAPPED_SHARE * FEW_DEMOS / max(len(chats), FEW_DEMOS)
        self._tokenizer = tokenizer
        self._words_by_case: dict[bool, list[str]] | None = None

    def varied(self, chat: Messages, rng: random.Random) -> Messages:
        """Return the chat with other words wherever such a value stands, in prompt and reply."""

        def other_word(word: re.Match[str]) -> str:
            alike = self._words(capitalised=word[0][0].isupper())
            return rng.choice(alike or [word[0]])

        texts = [value.text for value in _values(chat) if value.field in self.fields]
        swaps = {}
        for text in dict.fromkeys(texts):
            if rng.random() < self._share:
                swaps[text] = _WORD.sub(other_word, text)
        if not swaps:
            return chat

        # The longest come first, since one value may be part of another.
        pattern = _as_whole_words(sorted(swaps, key=len, reverse=True))

        def swap(text: str) -> str:
            return pattern.sub(lambda found: swaps[found[0]], text)

        return [
            message if message["role"] == "system" else _with_texts_changed(message, swap)
            for message in chat
        ]

    def _words(self, capitalised: bool) -> list[str]:
        """Return the whole words in the model's vocabulary, which are read when first needed."""
        if self._words_by_case is None:
            self._words_by_case = {True: [], False: []}
            for token in range(len(self._tokenizer)):
                text = self._tokenizer.decode([token])
                if _TOKEN_THAT_IS_A_WORD.fullmatch(text):
                    word = text.strip()
                    self._words_by_case[word[0].isupper()].append(word)
        return self._words_by_case[capitalised]


def _with_texts_changed(part: Any, change: Callable[[str], str]) -> Any:
    """Apply `change` to every text in a message, except those that give it its structure."""
    if isinstance(part, str):
        return change(part)
    if isinstance(part, list):
        return [_with_texts_changed(item, change) for item in part]
    if isinstance(part, dict):
        return {
            name: value if name in _STRUCTURE_OF_A_MESSAGE else _with_texts_changed(value, change)
            for name, value in part.items()
        }
    return part


def _listed_values(schema: object) -> Iterator[str]:
    """Yield the texts in every `enum` of a JSON Schema, or of a list of them."""
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from _listed_values(part)
    elif isinstance(schema, Mapping):
        choices = schema.get("enum")
        if isinstance(choices, list):
            yield from (choice for choice in choices if isinstance(choice, str))
        yield from _listed_values(list(schema.values()))


def _values(chat: Messages) -> Iterator[_Value]:
    """Yield the values in all of the assistant's turns."""
    told = ""
    for message in chat:
        if message["role"] == "assistant":
            for field, text in _fields_of_turn(message):
                yield _Value(field, text, is_copied=bool(_as_whole_words([text]).search(told)))
        elif message["role"] != "system":
            told += "\n" + text_of(message["content"])


def _fields_of_turn(message: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each field of a JSON reply and each argument of a call, with its text."""
    documents = [("", message["content"])]
    for call in calls_of(message):
        documents.append((call["function"]["name"], call["function"]["arguments"]))
    for name, written in documents:
        try:
            parsed = json.loads(written)
        except (ValueError, TypeError):
            continue
        if isinstance(parsed, dict | list):
            yield from _fields(parsed, name)


def _fields(part: object, path: str) -> Iterator[tuple[str, str]]:
    """Yield each text in a JSON value that has a word, with its dotted path."""
    if isinstance(part, dict):
        for name, value in part.items():
            yield from _fields(value, f"{path}.{name}")
    elif isinstance(part, list):
        for value in part:
            yield from _fields(value, path)
    elif isinstance(part, str) and _WORD.search(part):
        yield path, part


def _as_whole_words(texts: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the texts, but not inside a longer word."""
    alternatives = "|".join(re.escape(text) for text in texts)
    return re.compile(rf"(?<!\w)(?:{alternatives})(?!\w)")
