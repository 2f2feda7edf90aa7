"""A table's row, and how its cells are read as text, labels, lists and numbers."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guessgym.data.numbers import parse_number
from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.columns import column_key, repeat_error, repeated_keys
from guessgym.errors import InputError, first_few
from guessgym.limits import MAX_ROW_CHARS

# The names of the classes, by `column_key`, for each column that stores its classes as numbers.
ClassNames = Mapping[str, Sequence[str]]

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_OBJECT = re.compile(r"""\[?\s*\{\s*["'][^"']*["']\s*:""")
_LIST_OF_NAMES = re.compile(r"""\[\s*(["'].*["']\s*)?\]""")
_ITEM_SEPARATOR = re.compile(r"[;|\n]")
_NO_NUMBER = frozenset(["", "..", "na", "n/a", "#n/a", "nan", "null", "-"])
# As in 1,234 and 1.234, where the mark may stand for decimals or for thousands.
_DOUBTFUL_MARK = re.compile(r"[^\d.,]*[1-9]\d{0,2}(?P<mark>[.,])\d{3}")


@dataclass(slots=True)
class Row:
    """One row's cells by `column_key`, and the place that they came from.

    A method that takes `names` reads the first of those that is a column.
    """

    file: Path | str
    number: int
    cells: dict[str, Any]  # of whatever types the file's format has
    unit: str = "line"  # what `number` counts
    decimal_mark: str | None = None  # known when the delimiter rules the other one out
    written: Sequence[str] = ()  # the column names as the file spells them
    repeated: Sequence[str] = ()  # keys of several columns, which is an error only if one is read
    class_names: ClassNames | None = None

    def __post_init__(self) -> None:
        lengths = [len(cell) for cell in self.cells.values() if isinstance(cell, str)]
        if sum(lengths) > MAX_ROW_CHARS:
            raise InputError(f"{self.where}: over the limit of {MAX_ROW_CHARS:,} characters a row.")

    @classmethod
    def of(
        cls,
        file: Path | str,
        number: int,
        record: Mapping[str, object],
        unit: str,
        class_names: ClassNames | None = None,
    ) -> "Row":
        """Make a row of a record that names its own columns, such as a JSON object."""
        cells = {column_key(name): cell for name, cell in record.items()}
        repeated: Sequence[str] = ()
        if len(cells) < len(record):
            repeated = repeated_keys(map(column_key, record))
        return cls(
            file,
            number,
            cells,
            unit,
            written=tuple(record),
            repeated=repeated,
            class_names=class_names,
        )

    @property
    def where(self) -> str:
        """The row's place, as an error names it."""
        return f"{self.file}, {self.unit} {self.number}"

    def is_blank(self) -> bool:
        """Tell whether all the cells are empty."""
        return not any(map(cell_text, self.cells.values()))

    def value(self, *names: str) -> Any:
        """Return the cell in the type that the file gave it, or None if there is no such column."""
        for name in names:
            key = column_key(name)
            if key in self.cells:
                if key in self.repeated:
                    raise repeat_error(self.where, key)
                return self.cells[key]
        return None

    def text(self, *names: str) -> str:
        """Return the cell's trimmed text, which is empty if the cell or its column is missing."""
        return self._as_text(self.value(*names), names[0])

    def required(self, *names: str) -> str:
        """Return the cell's trimmed text, and refuse a row that has none."""
        text = self.text(*names)
        if not text:
            raise InputError(f"{self.where}: {names[0]!r} is missing or empty.")
        return text

    def label(self, *names: str) -> str:
        """Return the name of the row's one class, or "" if it has none. A list of one counts."""
        value = self.value(*names)
        if isinstance(value, str) and not value.startswith(("[", "{")):  # the common case
            return self._as_text(value, names[0])
        if isinstance(value, str) and _LIST_OF_NAMES.fullmatch(value):
            value = self.items(*names)

        labels = value if isinstance(value, list) else [value]
        if not labels:
            return ""
        if _holds_json(labels[0]):
            raise InputError(
                f"{self.where}: {names[0]!r} holds JSON, such as an annotation tool's spans, and "
                "not a label. Export a column that holds each row's label alone."
            )
        if len(labels) > 1:
            raise InputError(
                f"{self.where}: {names[0]!r} holds several labels ({first_few(labels, 3)}), so the "
                "file looks multi-label. Give each row one."
            )
        if isinstance(labels[0], int) and self.classes(*names):
            return self._class_name(labels[0], names)
        return self._as_text(labels[0], names[0])

    def classes(self, *names: str) -> Sequence[str]:
        """Return the names that the file gives to the numbers in this column, if it gives any."""
        if self.class_names:
            for key in map(column_key, names):
                if key in self.cells:
                    return self.class_names.get(key, ())
        return ()

    def items(self, *names: str) -> list[str]:
        """Return a list, which may be typed in a cell: `a; b`, `a | b`, `a, b` or `["a", "b"]`."""
        items = self.value(*names)
        if not isinstance(items, list):
            items = _typed_list(self.text(*names))
        if any(isinstance(item, list | dict) for item in items):
            raise InputError(f"{self.where}: {names[0]!r} must be a flat list of names.")
        return [text for text in map(cell_text, items) if text]

    def number_in(self, *names: str) -> float | None:
        """Return a number that is written with either decimal mark, or None for a blank cell."""
        written = self.text(*names)
        if written.lower() in _NO_NUMBER:
            return None
        text = written.removesuffix("$").removesuffix(".").strip()

        doubtful = _DOUBTFUL_MARK.fullmatch(text)
        is_text = isinstance(self.value(*names), str)
        if is_text and doubtful and doubtful["mark"] != (self.decimal_mark or "."):
            raise InputError(
                f"{self.where}: {written!r} in {names[0]!r} is ambiguous: {doubtful['mark']!r} may "
                "mark decimals or thousands. Write the number without a thousands separator."
            )
        if text.count(",") == 1 and "." not in text:  # one for thousands was refused just above
            text = text.replace(",", ".")
        number = parse_number(text, decimal_comma=True)
        if number is None or not math.isfinite(number):
            raise InputError(f"{self.where}: {written!r} in {names[0]!r} is not a number.")
        return float(number)

    def _class_name(self, index: int, names: Sequence[str]) -> str:
        classes = self.classes(*names)
        if index < 0:  # `datasets` stores -1 for a row without a label
            return ""
        if index >= len(classes):
            raise InputError(f"{self.where}: class {index} in {names[0]!r} has no name.")
        return self._as_text(classes[index], names[0])

    def _as_text(self, value: object, name: str) -> str:
        if isinstance(value, (list, dict, bytes)):
            raise InputError(f"{self.where}: {name!r} must be text, not {type(value).__name__}.")
        text = cell_text(value)
        if not text.isascii() and _LONE_SURROGATE.search(text):
            raise InputError(f"{self.where}: {name!r} holds half of a Unicode character.")
        return text


def _holds_json(value: object) -> bool:
    if isinstance(value, str):
        return bool(_JSON_OBJECT.match(value))
    return isinstance(value, dict | list)


def _typed_list(text: str) -> Sequence[object]:
    """Split the text of a cell into the items that it lists."""
    if text.startswith("["):
        return _bracketed_list(text)
    if _ITEM_SEPARATOR.search(text):
        return _ITEM_SEPARATOR.split(text)
    return text.split(",")


def _bracketed_list(text: str) -> Sequence[object]:
    """Read a list as Python or JSON write it, or as a person types it, with any quotes or none."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, OverflowError, RecursionError):
        value = None
    if isinstance(value, list):
        return value
    return [item.strip(" '\"“”„") for item in text.strip("[]").split(",")]
