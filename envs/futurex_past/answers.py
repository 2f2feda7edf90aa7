"""Compare FutureX answers: sets of options, numbers and rankings."""

import ast
import html
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from guessgym.data.numbers import parse_number
from guessgym.replies import readings, undecorated

_MAX_ANSWER_CHARS = 20_000
_MAX_SEPARATORS_IN_OPTION = 16
_COMMA = re.compile(r"[,，、\n]")
_OPTION_SEPARATOR = re.compile(r"(,? and |[,，、;\n]| & )")
# This matches B. Blue, (B) Blue, **B:** Blue, B - Blue and B (Blue).
_LABEL_AND_TEXT = re.compile(r"[*(]{0,3}(?P<label>\S)[*.):]{0,4} (?:[-–—] )?(?P<text>.+)")
_ENTITY = re.compile(r"&#?\w{1,8};")
_OPTION_FILLER = "the outcome be "


def list_items(text: str) -> list[str]:
    """Return the items of a list that is written as text, quoted or not. Other text is one item."""
    if not (text.startswith("[") and text.endswith("]")):
        return [text] if text else []
    try:
        with warnings.catch_warnings(action="ignore"):  # about stray backslashes
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
        value = None
    if not isinstance(value, list):
        return item_texts([text[1:-1]])
    try:
        return item_texts(value)
    except ValueError:  # an integer too long to print
        return [text]


def item_texts(items: Iterable[object]) -> list[str]:
    """Return the items as stripped texts, without the blank ones."""
    texts = [str(item).strip() for item in items if item is not None]
    return [text for text in texts if text]


class AnswerKey:
    """Decides whether a written answer equals a question's gold answer.

    Gold that names options is a set of their labels. Any other gold is a list of values, whose
    order matters. With `lowercase`, letter case does not.
    """

    def __init__(self, gold: Sequence[str], options: Mapping[str, str], lowercase: bool) -> None:
        self.options = options
        self._lowercase = lowercase
        self._texts_of_label = {
            label: [self._plain(text), self._plain(text.removeprefix(_OPTION_FILLER))]
            for label, text in options.items()
        }
        self._label_of_text: dict[str, str] = {}
        for label, texts in self._texts_of_label.items():
            for text in texts:
                self._label_of_text.setdefault(text, label)
        if lowercase:
            self._label_of_text |= {label.lower(): label for label in options}

        self._gold_labels = self._chosen_labels(gold)
        self._gold_values = self._values(gold)
        self.names_options = bool(self._gold_labels)
        self.written = ", ".join(sorted(self._gold_labels) if self._gold_labels else gold)

    def matches(self, answer: str) -> bool:
        """Say whether `answer` equals the gold answer."""
        if not answer or len(answer) > _MAX_ANSWER_CHARS:
            return False
        candidates = []
        for text in readings(answer):
            candidates.append([text])  # as it is written first, since "[" and "]" are labels too
            candidates.append(list_items(text))
        if self._gold_labels:
            return self._first_choice(candidates) == self._gold_labels
        most, conjunction, last = undecorated(answer).rpartition(" and ")
        if conjunction:
            candidates.append([most.removesuffix(","), last])
        return any(self._values(items) == self._gold_values for items in candidates)

    def _first_choice(self, candidates: list[list[str]]) -> frozenset[str] | None:
        """Return the labels of the first reading of an answer that names options."""
        for items in candidates:
            labels = self._chosen_labels(items)
            if labels:
                return labels
        return None

    def _chosen_labels(self, items: Sequence[str]) -> frozenset[str] | None:
        """Return the labels that `items` name, or None if any part names no option."""
        chosen = set()
        for item in items:
            parts = _OPTION_SEPARATOR.split(_unescaped(item))  # texts and separators, in turn
            start = 0
            while start < len(parts):
                option = self._longest_option(parts, start)
                if option is None:
                    return None
                label, end = option
                chosen.add(label)
                start = end + 1
        return frozenset(chosen)

    def _longest_option(self, parts: list[str], start: int) -> tuple[str, int] | None:
        """Return the label of the option that begins at `parts[start]`, and the index of its end.

        An option's own text may hold separators, so the longest run of parts wins.
        """
        furthest = min(len(parts), start + 2 * _MAX_SEPARATORS_IN_OPTION)
        for end in reversed(range(start + 1, furthest + 1, 2)):
            label = self._label("".join(parts[start:end]))
            if label:
                return label, end
        return None

    def _label(self, written: str) -> str | None:
        """Return the label of the option that is named by its label, its text, or both."""
        for reading in readings(written.strip()):
            label = self._label_by_one_name(reading) or self._label_by_both_names(reading)
            if label:
                return label
        return None

    def _label_by_one_name(self, written: str) -> str | None:
        if written in self.options:
            return written
        return self._label_of_text.get(self._plain(written))

    def _label_by_both_names(self, written: str) -> str | None:
        """Read `B. Blue` as B, if Blue is that option's text."""
        both = _LABEL_AND_TEXT.fullmatch(written)
        if not both:
            return None
        label = self._label_by_one_name(both["label"])
        if not label:
            return None
        own_texts = self._texts_of_label[label]
        agree = any(self._plain(text) in own_texts for text in readings(both["text"]))
        return label if agree else None

    def _values(self, items: Sequence[str]) -> list[str | Decimal]:
        """Return the items' values. Commas separate values, except within one number."""
        values: list[str | Decimal] = []
        for item in items:
            whole = self._value(item)
            if isinstance(whole, Decimal):
                values.append(whole)
            else:
                values.extend(map(self._value, _COMMA.split(item)))
        return values

    def _value(self, written: str) -> str | Decimal:
        bare = undecorated(written.strip())
        number = parse_number(bare)
        return self._plain(bare) if number is None else number

    def _plain(self, text: str) -> str:
        """Return the form in which texts are compared."""
        text = unicodedata.normalize("NFC", _unescaped(text))
        text = " ".join(text.split())
        return text.lower() if self._lowercase else text


def _unescaped(text: str) -> str:
    """Decode entities such as `&amp;`. Unlike in HTML, an entity here needs its semicolon."""
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
