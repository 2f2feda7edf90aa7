"""Writing CSV and TSV, so that no text becomes a spreadsheet's formula.

A cell is a value, and a field is a cell as the file spells it, with its quotes.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from guessgym.data.tables.cells import written_text
from guessgym.errors import warn

_QUOTED_FIELD = r' *"(?:[^"]++|"")*+"'
_NUMBER_TO_THE_END = r'\s*+[-+]?[\d.,]*+(?:[eE][-+]?\d+)?%?\s*+"?\Z'
# Matches a field's opening quote, or nothing, if what follows would be run as a formula.
_BEFORE_FORMULA = re.compile(rf'(?: *")?+(?=[\t\r]|\s*[=@+-])(?!{_NUMBER_TO_THE_END})')
_FIELD_WITH_DECIMAL_COMMA = re.compile(r'(?:^|;)"?-?\d+,\d+"?(?:;|\r?$)', re.MULTILINE)


class Layout(NamedTuple):
    """How the records of a user's file are laid out."""

    width: int
    delimiter: str
    quoting: bool

    def fields(self, record: str) -> list[str]:
        """Split a record into exactly `width` fields, each as it is written."""
        field = f"[^{self.delimiter}]*+"
        if self.quoting:
            field = f"{_QUOTED_FIELD}|{field}"
        fields = re.findall(f"({field})[{self.delimiter}]", record + self.delimiter)
        return (fields + [""] * self.width)[: self.width]


def delimited_text(rows: Iterable[Sequence[object]], delimiter: str) -> str:
    """Return the text of a new CSV or TSV file."""
    records = [[_field(cell, delimiter) for cell in row] for row in rows]
    _defuse_formulas(records)
    return "".join(f"{delimiter.join(fields)}\r\n" for fields in records)


def lines_with_columns(
    lines: Sequence[str], added: Mapping[int, Sequence[object]], layout: Layout, new_delimiter: str
) -> str:
    """Return the text of a user's file with more cells at the end of each record.

    `added` holds those cells, by the number of the line on which the record starts.
    """
    starts = [number - 1 for number in added]
    sources = ["".join(lines[start:end]) for start, end in pairwise([*starts, len(lines)])]
    bodies = [source.rstrip("\r\n") for source in sources]
    decimal_mark = "."
    if layout.delimiter == ";" and any(map(_FIELD_WITH_DECIMAL_COMMA.search, bodies)):
        decimal_mark = ","

    records: list[list[str]] = []
    for body, cells in zip(bodies, added.values(), strict=True):
        if not body:  # a blank line stays blank
            records.append([])
            continue
        fields = layout.fields(body)
        if new_delimiter != layout.delimiter:
            fields = [_requoted(field, new_delimiter) for field in fields]
        records.append(fields + [_field(cell, new_delimiter, decimal_mark) for cell in cells])
    _defuse_formulas(records)

    pieces = list(lines[: starts[0]])  # the title above the header
    for fields, source, body in zip(records, sources, bodies, strict=True):
        line_end = source.removeprefix(body)
        pieces.append(new_delimiter.join(fields) + line_end)
    return "".join(pieces)


def _field(cell: object, delimiter: str, decimal_mark: str = ".") -> str:
    """Spell a cell as a field, in quotes if it needs them."""
    if cell is None:
        return ""
    if isinstance(cell, float):
        return str(cell).replace(".", decimal_mark)
    text = written_text(cell)
    if any(mark in text for mark in (delimiter, '"', "\r", "\n")):
        return '"' + text.replace('"', '""') + '"'
    return text


def _requoted(field: str, delimiter: str) -> str:
    """Quote a field if it needs that under a delimiter which it was not written for."""
    if re.fullmatch(_QUOTED_FIELD, field):
        return field
    return _field(field, delimiter)


def _defuse_formulas(records: Iterable[list[str]]) -> None:
    """Put an apostrophe before each cell that a spreadsheet would run, and warn of it."""
    defused = 0
    for fields in records:
        for at, field in enumerate(fields):
            opening = _BEFORE_FORMULA.match(field)
            if opening:
                fields[at] = f"{opening[0]}'{field[opening.end() :]}"
                defused += 1
    if defused:
        warn(f"Put ' before {defused} cells that a spreadsheet would run as formulas.")
