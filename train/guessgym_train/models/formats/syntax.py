"""The syntax of a model's tool calls, and reading calls by it.

Every format is the same sequence, with its own texts between the names and the arguments:

    opening  NAME  after_name  ARGUMENTS  (between  NAME  after_name  ARGUMENTS)*  closing

For `[price(item="lamp"), stock()]` those four texts are `[`, `(`, `), ` and `)]`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from guessgym.calls import Message
from guessgym_train.models.formats.template import TAG, Tools
from guessgym_train.models.formats.values import read_literal, typed

ANY_WORD = "\0"  # stands in a format's texts for a call's id, or a second mention of its name
_WORD = r"[\w.$@-]++"
_SPACE = r"\s*+"
_PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")


class Call(NamedTuple):
    """A call that could be read."""

    name: str
    arguments: Message


@dataclass(frozen=True)
class ListedArguments:
    """The syntax of arguments that are not one JSON object, but are written one by one.

    Each is `before_key KEY before_value VALUE after_value`, and `separator` parts them. A value
    that is text has `before_text TEXT after_text` in place of `before_value VALUE`.
    """

    before_key: str
    before_value: str
    before_text: str
    after_text: str
    after_value: str
    separator: str
    escapes_text: bool  # with backslashes; else a text ends where the call's syntax goes on

    @property
    def marks_text(self) -> bool:
        """Whether the text "1" looks other than the number. If not, only a schema tells."""
        return self.before_text != self.before_value


@dataclass(frozen=True)
class CallSyntax:
    """The texts around a model's calls. Spaces in and around them are free."""

    opening: str
    after_name: str
    listed: ListedArguments | None  # None if the arguments are one JSON object
    between: str | None  # None if a message has at most one call
    closing: str

    def read(self, text: str, tools: Tools) -> tuple[str, list[Call | str]]:
        """Return the text beside the calls, and the calls. A broken one is given as its text."""
        beside = ""
        calls: list[Call | str] = []
        position = 0
        while head := self._first_head.search(text, position):
            beside += text[position : head.start()]
            position = self._read_run(text, head, tools, calls)
        return beside + text[position:], calls

    def _read_run(
        self, text: str, first_head: re.Match[str], tools: Tools, calls: list[Call | str]
    ) -> int:
        """Append the calls from an opening up to its closing, and return where that ends."""
        head: re.Match[str] | None = first_head
        while head:
            try:
                call, end = self._read_call(text, head, tools)
            except ValueError:
                # It spoils no other call: reading goes on where the next one begins.
                following = self._any_head.search(text, head.end())
                broken_end = following.start() if following else len(text)
                calls.append(text[head.start() : broken_end].strip())
                head = following
                continue
            calls.append(call)
            head = self._next_head.match(text, end)
            closing = self._closing.match(text, end)
            if closing and not head:
                return closing.end()
        return len(text)

    def _read_call(self, text: str, head: re.Match[str], tools: Tools) -> tuple[Call, int]:
        """Return the call and the end of its arguments, or raise ValueError."""
        name = head["name"]
        if name is None:
            raise ValueError("No name follows the opening.")
        if self.listed:
            schemas = _argument_schemas(name, tools)
            arguments, end = self._read_listed(text, head.end(), self.listed, schemas)
        else:
            arguments, end = _read_object(text, head.end())
        if not (self._next_head.match(text, end) or self._closing.match(text, end)):
            raise ValueError("The call is not closed.")
        return Call(name, arguments), end

    def _read_listed(
        self, text: str, position: int, listed: ListedArguments, schemas: Mapping[str, Any]
    ) -> tuple[Message, int]:
        arguments: Message = {}
        before_key = listed.before_key
        while key := re.compile(_key_pattern(before_key, listed)).match(text, position):
            schema = schemas.get(key["key"], {})
            arguments[key["key"]], position = self._read_value(text, key.end(), listed, schema)
            before_key = listed.separator + listed.before_key
        return arguments, position

    def _read_value(
        self, text: str, position: int, listed: ListedArguments, schema: Mapping[str, Any]
    ) -> tuple[object, int]:
        """Read from the end of a key to the end of `after_value`."""
        if not listed.escapes_text:
            raw = re.compile(self._raw_text_pattern(listed), re.DOTALL).match(text, position)
            if raw:
                value = raw["text"] if listed.marks_text else typed(raw["text"], schema)
                return value, raw.end()
        start = _end_of(listed.before_value, text, position)
        own_quote = listed.after_text if TAG.fullmatch(listed.after_text) else ""
        value, end = read_literal(text, start, own_quote)
        return value, _end_of(listed.after_value, text, end)

    def _raw_text_pattern(self, listed: ListedArguments) -> str:
        """Match a text with no escapes, up to the first end mark after which the call goes on."""
        start = _SPACE + pattern_of(listed.before_text)
        if listed.before_text.endswith("\n"):
            start += r"\n?"
        end_marks = listed.after_text + listed.after_value
        end = pattern_of(end_marks)
        if end_marks.startswith("\n"):
            end = r"\n?" + end
        next_key = _key_pattern(listed.separator + listed.before_key, listed)
        goes_on = f"{next_key}|{self._next_head.pattern}|{self._closing.pattern}"
        return f"{start}(?P<text>.*?){end}(?={goes_on})"

    @cached_property
    def name_pattern(self) -> str:
        """Matches a call from its name up to its arguments."""
        return f"{_SPACE}(?P<name>{_WORD}){_SPACE}{pattern_of(self.after_name)}"

    @cached_property
    def _first_head(self) -> re.Pattern[str]:
        opening = pattern_of(self.opening)
        if not TAG.search(self.opening + self.after_name):
            # Without a tag, only its place at the start of a line or after one sets a call apart.
            opening = rf"(?<![^\n>])[ ]*+{opening}"
        return re.compile(f"{opening}{self.name_pattern}|{self._opening_tag}")

    @cached_property
    def _next_head(self) -> re.Pattern[str]:
        return re.compile(f"{_SPACE}{self._between}{self.name_pattern}")

    @cached_property
    def _any_head(self) -> re.Pattern[str]:
        start = f"(?:{self._between}|{pattern_of(self.opening)})"
        return re.compile(f"{start}{self.name_pattern}|{self._opening_tag}")

    @cached_property
    def _closing(self) -> re.Pattern[str]:
        return re.compile(_SPACE + pattern_of(self.closing))

    @property
    def _between(self) -> str:
        return "(?!)" if self.between is None else pattern_of(self.between)

    @property
    def _opening_tag(self) -> str:
        """Matches the tag that shows a call to be meant, even if no name follows it."""
        tag = TAG.match(self.opening.lstrip())
        return re.escape(tag[0]) if tag else "(?!)"


def pattern_of(text: str) -> str:
    """Return a pattern for one of a format's texts, with any spaces between its words and marks."""
    pieces = _PIECE.findall(text)
    return _SPACE.join(_WORD if piece == ANY_WORD else re.escape(piece) for piece in pieces)


def _key_pattern(before_key: str, listed: ListedArguments) -> str:
    value_start = f"{pattern_of(listed.before_value)}|{pattern_of(listed.before_text)}"
    return f"{_SPACE}{pattern_of(before_key)}{_SPACE}(?P<key>{_WORD})(?={_SPACE}(?:{value_start}))"


def _end_of(expected: str, text: str, position: int) -> int:
    found = re.compile(_SPACE + pattern_of(expected)).match(text, position)
    if not found:
        raise ValueError(f"{expected!r} is missing.")
    return found.end()


def _read_object(text: str, position: int) -> tuple[Message, int]:
    arguments, end = read_literal(text, position)
    if isinstance(arguments, str):  # as OpenAI's API has them, and so some models write them
        arguments, _ = read_literal(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("The arguments are no object.")
    return arguments, end


def _argument_schemas(name: str, tools: Tools) -> Mapping[str, Any]:
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters", {}).get("properties") or {}
    return {}
