"""Comparing FutureX answers: sets of options, numbers and rankings."""

import ast
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from decimal import Decimal

_MAX_ANSWER_CHARS = 20_000
_MAX_COMMAS_IN_OPTION = 12
_COMMA = re.compile(r"[,，、\n]")
_NUMBER = re.compile(r"[-+]?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?([eE][-+]?\d{1,3})?")
_OPTION_FILLER = "the outcome be "


def list_items(text: str) -> list[str]:
    """The items of a stringified list, quoted or not; other text is a single item."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text] if text else []
    try:
        with warnings.catch_warnings(action="ignore"):  # stray backslashes
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        value = None
    if isinstance(value, list):
        try:
            return [str(item).strip() for item in value if item is not None and str(item).strip()]
        except ValueError:  # an integer too long to print
            return [text]
    return [text[1:-1].strip()] if text[1:-1].strip() else []


class AnswerKey:
    """Decides whether a written answer equals a question's gold answer."""

    def __init__(self, gold: Sequence[str], options: Mapping[str, str], lowercase: bool) -> None:
        self.options, self._lowercase = options, lowercase
        self._labels: dict[str, str] = {}
        for label, text in options.items():
            for written in (text, text.removeprefix(_OPTION_FILLER), f"{label}. {text}"):
                self._labels.setdefault(self._plain(written), label)
        if lowercase:
            self._labels |= {label.lower(): label for label in options}
        self._gold_labels = self._chosen(gold)
        self._gold_values = self._values(gold)
        self.written = ", ".join(sorted(self._gold_labels) if self._gold_labels else gold)

    def matches(self, answer: str) -> bool:
        if not answer or len(answer) > _MAX_ANSWER_CHARS:
            return False
        # As written first: "[" and "]" are labels too.
        readings = ([answer], list_items(answer))
        if self._gold_labels:
            return next(filter(None, map(self._chosen, readings)), None) == self._gold_labels
        return any(self._values(items) == self._gold_values for items in readings)

    def _plain(self, text: str) -> str:
        text = " ".join(unicodedata.normalize("NFC", text).split())
        return text.lower() if self._lowercase else text

    def _label(self, written: str) -> str | None:
        written = written.strip()
        return written if written in self.options else self._labels.get(self._plain(written))

    def _chosen(self, items: Sequence[str]) -> frozenset[str] | None:
        """The labels that `items` name, or None if any part names no option."""
        chosen = set()
        for item in items:
            parts, start = re.split(r"([,，、\n])", item), 0
            while start < len(parts):
                # An option's text may hold commas, so the longest run of parts wins.
                ends = range(start + 1, min(len(parts), start + 2 * _MAX_COMMAS_IN_OPTION) + 1, 2)
                for end in reversed(ends):
                    if label := self._label("".join(parts[start:end])):
                        break
                else:
                    return None
                chosen.add(label)
                start = end + 1
        return frozenset(chosen)

    def _values(self, items: Sequence[str]) -> list[str | Decimal]:
        parts = [
            part.strip()
            for item in items
            for part in ([item] if _NUMBER.fullmatch(item) else _COMMA.split(item))
        ]
        return [
            Decimal(part.replace(",", "")) if _NUMBER.fullmatch(part) else self._plain(part)
            for part in parts
        ]
