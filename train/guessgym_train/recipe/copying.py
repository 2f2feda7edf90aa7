"""Varying the values that demos copy from their prompts, so that copying is what is learned.

From two dozen names, a small model learns those names, and then misspells a new one.
"""

import json
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from guessgym.calls import calls_of
from guessgym.task import Messages, text_of

_LEAST_DEMOS = 4  # that show a field to be copied
_SWAPPED = 0.75  # of its values
_STRUCTURE = ("role", "type", "id", "tool_call_id", "name")  # of a message
_WORD = re.compile(r"[^\W\d_]{2,}")
_SPARE_WORD = re.compile(r" [A-Za-z][a-z]{3,}")


class CopiedValues:
    """Those of a call's argument or a JSON reply's field that all demos take word for word."""

    def __init__(self, chats: Sequence[Messages], tokenizer: Any) -> None:
        copied: dict[str, list[bool]] = defaultdict(list)
        for field, _, is_copy in (each for chat in chats for each in _values(chat)):
            copied[field].append(is_copy)
        self.fields = {f for f, each in copied.items() if len(each) >= _LEAST_DEMOS and all(each)}
        self._words: dict[bool, list[str]] = {
            True: [],
            False: [],
        }  # by whether they are capitalised
        for token in range(len(tokenizer)) if self.fields else ():
            if _SPARE_WORD.fullmatch(text := tokenizer.decode([token])):
                self._words[text[1].isupper()].append(text[1:])

    def varied(self, chat: Messages, rng: random.Random) -> Messages:
        """With other words, from the model's vocabulary, wherever such a value stands."""

        def other_word(word: re.Match[str]) -> str:
            return rng.choice(self._words[word[0][0].isupper()] or [word[0]])

        values = dict.fromkeys(value for field, value, _ in _values(chat) if field in self.fields)
        swaps = {v: _WORD.sub(other_word, v) for v in values if rng.random() < _SWAPPED}
        if not swaps:
            return chat
        found = _whole(*sorted(swaps, key=len, reverse=True))

        def swapped(part: Any) -> Any:
            if isinstance(part, dict):
                return {n: v if n in _STRUCTURE else swapped(v) for n, v in part.items()}
            if isinstance(part, list):
                return list(map(swapped, part))
            return found.sub(lambda value: swaps[value[0]], part) if isinstance(part, str) else part

        return [message if message["role"] == "system" else swapped(message) for message in chat]


def _values(chat: Messages) -> Iterator[tuple[str, str, bool]]:
    """Each field of the assistant's that holds a text, that text, and whether it was given."""
    given = ""
    for message in chat:
        if message["role"] != "assistant":
            given += f"\n{text_of(message['content'])}" * (message["role"] != "system")
            continue
        functions = (call["function"] for call in calls_of(message))
        for name, text in [
            ("", message["content"]),
            *((f["name"], f["arguments"]) for f in functions),
        ]:
            with suppress(ValueError, TypeError):
                if isinstance(parsed := json.loads(text), dict | list):
                    for field, value in _texts(parsed, name):
                        yield field, value, bool(_whole(value).search(given))


def _texts(part: Any, field: str) -> Iterator[tuple[str, str]]:
    if isinstance(part, dict):
        for name, value in part.items():
            yield from _texts(value, f"{field}.{name}")
    elif isinstance(part, list):
        for value in part:
            yield from _texts(value, field)
    elif isinstance(part, str) and _WORD.search(part):
        yield field, part


def _whole(*values: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, values))})(?!\w)")
