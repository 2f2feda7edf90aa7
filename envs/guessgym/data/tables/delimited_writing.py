"""Writing CSV and TSV, so that no text becomes a formula."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from guessgym.data.tables.cells import written_text
from guessgym.errors import warn

_QUOTED = r' *"(?:[^"]++|"")*+"'
_NUMBER = r'\s*+[-+]?[\d.,]*+(?:[eE][-+]?\d+)?%?\s*+"?\Z'
_BEFORE_FORMULA = re.compile(rf'(?: *")?+(?=[\t\r]|\s*[=@+-])(?!{_NUMBER})')
_DECIMAL_COMMA = re.compile(r'(?:^|;)"?-?\d+,\d+"?(?:;|\r?$)', re.MULTILINE)


def delimited_text(rows: Iterable[Sequence[Any]], delimiter: str) -> str:
    records = _without_formulas([[_field(cell, delimiter) for cell in row] for row in rows])
    return "".join(f"{delimiter.join(fields)}\r\n" for fields in records)


def lines_with_columns(
    lines: Sequence[str],
    added: Mapping[int, Sequence[Any]],
    width: int,
    delimiter: str,
    quoting: bool,
    new_delimiter: str,
) -> str:
    """`added` holds the cells to put after `width` others, by the line on which a record starts."""
    starts = [*(number - 1 for number in added), len(lines)]
    sources = ["".join(lines[start:end]) for start, end in pairwise(starts)]
    bodies = [source.rstrip("\r\n") for source in sources]
    plain = f"[^{delimiter}]*+"
    field = re.compile(f"({_QUOTED}|{plain})[{delimiter}]" if quoting else f"({plain})\t")
    mark = "," if delimiter == ";" and any(map(_DECIMAL_COMMA.search, bodies)) else "."
    records = []
    for body, cells in zip(bodies, added.values(), strict=True):
        fields = (field.findall(body + delimiter) + [""] * width)[:width]
        if new_delimiter != delimiter:
            fields = [f if re.fullmatch(_QUOTED, f) else _field(f, new_delimiter) for f in fields]
        fields += [_field(cell, new_delimiter, mark) for cell in cells]
        records.append(fields if body else [])
    return "".join(lines[: starts[0]]) + "".join(
        new_delimiter.join(fields) + source[len(body) :]
        for fields, source, body in zip(_without_formulas(records), sources, bodies, strict=True)
    )


def _field(cell: Any, delimiter: str, decimal_mark: str = ".") -> str:
    if isinstance(cell, float):
        return str(cell).replace(".", decimal_mark)
    text = "" if cell is None else written_text(cell)
    if any(mark in text for mark in (delimiter, '"', "\r", "\n")):
        return '"' + text.replace('"', '""') + '"'
    return text


def _without_formulas(records: list[list[str]]) -> list[list[str]]:
    guarded = 0
    for fields in records:
        for at, field in enumerate(fields):
            if before := _BEFORE_FORMULA.match(field):
                fields[at] = f"{before[0]}'{field[before.end() :]}"
                guarded += 1
    if guarded:
        warn(f"Put ' before {guarded} cells that a spreadsheet would run as formulas.")
    return records
