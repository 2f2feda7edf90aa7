"""What CSV files and sheets share: finding the header, and making rows of the lines below it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.columns import Columns, column_key, header_keys, repeated_keys
from guessgym.data.tables.rows import Row, Table
from guessgym.errors import InputError, first_few, warn

HEADER_SEARCH_LINES = 30
_DECIMAL_MARKS = {",": ".", ";": ","}  # by delimiter
_UNNAMED = re.compile(r"|unnamed:_\d+")  # the second is how pandas saves the first


class Line(NamedTuple):
    number: int  # 0 for the header that we give to a file without one
    cells: Sequence[Any]
    source: str = ""  # the text that `cells` were parsed from
    delimiter: str = ""

    def written(self) -> Sequence[Any]:
        """The cells with the leading spaces that parsing skips, as it must before a quote."""
        if not self.source:
            return self.cells
        spaced = next(csv.reader(io.StringIO(self.source, newline=""), delimiter=self.delimiter))
        if len(spaced) != len(self.cells):
            return self.cells
        return [a if a.lstrip(" ") == b else b for a, b in zip(spaced, self.cells, strict=True)]


def named_header(head: list[Line], columns: Columns) -> Line | None:
    """The first line that names all the columns."""
    lines = _filled(head)
    for line, below in zip_longest(lines, lines[1:]):
        if not columns.missing(line.cells) and not _is_numeric_data(line, below, columns):
            return line
    return None


def given_header(head: list[Line], columns: Columns) -> Line | None:
    """A header for a file without one: the columns' numbers, or the task's guess."""
    if not (lines := _filled(head)):
        return None
    if columns.numbers:
        width = max(Counter(len(line.cells) for line in lines).items(), key=lambda w: w[::-1])[0]
        names = [str(number) for number in range(1, width + 1)]
        return None if columns.missing(names) else Line(0, names)
    guessed = columns.headerless and columns.headerless(list(map(cell_text, lines[0].cells)))
    return Line(0, guessed) if guessed else None


def no_header(file: Path, head: list[Line], columns: Columns, unit: str) -> InputError:
    if columns.numbers:
        return InputError(f"{file}: no column {max(columns.numbers)}, by name or by number.")
    nearest = min(
        head,
        key=lambda line: (len(columns.missing(line.cells)), len(line.cells) < 2, line.number),
        default=Line(1, []),
    )
    return columns.error(f"{file}, {unit} {nearest.number}", nearest.cells, columns.hint)


def _filled(lines: list[Line]) -> list[Line]:
    return [line for line in lines if any(map(cell_text, line.cells))]


def _is_numeric_data(line: Line, below: Line | None, columns: Columns) -> bool:
    """Whether a line holds the wanted columns' numbers only by chance, as cells of numbers."""
    if not columns.numbers or max(columns.numbers) > len(line.cells):
        return False
    under = [below.cells[at : at + 1] for at in columns.positions(line.cells)] if below else []
    return not any(char.isalpha() for cell in under for char in "".join(map(cell_text, cell)))


class Grid:
    """A header, and how the lines below it are read. A sheet has no delimiter."""

    def __init__(self, file: Path, header: Line, columns: Columns, delimiter: str = "") -> None:
        self._file, self._header, self._delimiter = file, header, delimiter
        self._unit = "line" if delimiter else "row"
        self._numbered = bool(columns.numbers) and not header.number
        keys = header_keys(header.cells)
        wanted = [] if columns.missing(header.cells) else columns.positions(header.cells)
        # A spreadsheet that opens text with unquoted delimiters spreads it over unnamed columns.
        after_text = keys[wanted[0] + 1 :] if columns.text_first and wanted and delimiter else []
        unnamed = bool(after_text) and all(map(_UNNAMED.fullmatch, after_text))
        self._rejoins = unnamed and wanted[0] == max(wanted)
        if self._rejoins:
            del keys[wanted[0] + 1 :]
        while keys and not keys[-1]:
            keys.pop()
        self._keys, self._repeated = keys, repeated_keys(keys)
        self._wanted_keys = {keys[at] for at in wanted}
        self._names = [name for name in map(cell_text, header.cells[: len(keys)]) if name]
        # Searching a line for one word is much cheaper than reading each cell as a name.
        telling = str(header.cells[wanted[0] if wanted else 0]).strip().lower()
        self._header_word = re.split(r"[\s_-]", telling)[0]
        columns.refuse_repeats(self._where(header), self._repeated)

    def table(self, lines: Iterable[Line], verbatim: bool) -> Table:
        names = ["" if name is None else str(name) for name in self._header.written()]
        return Table(names, self._rows(lines, verbatim))

    def _rows(self, lines: Iterable[Line], verbatim: bool) -> Iterator[tuple[Row, Sequence[Any]]]:
        file, keys, unit, names = self._file, self._keys, self._unit, self._names
        mark, rejoined = _DECIMAL_MARKS.get(self._delimiter), []
        for line in lines:
            if line.number <= self._header.number or (self._is_header(line) and not verbatim):
                continue
            cells = line.cells
            if len(cells) > len(keys):
                notes = verbatim and not self._delimiter  # a sheet's cells cannot have spilled
                if not notes and any(map(cell_text, cells[len(keys) :])):
                    cells = self._rejoin(line)
                    rejoined.append(line.number)
                cells = cells[: len(keys)]
            record = dict(zip_longest(keys, cells))
            record.pop("", None)
            row = Row(file, line.number, record, unit, mark, names, self._repeated).checked()
            yield row, self._as_wide_as_header(line.written()) if verbatim else ()
        if rejoined:
            warn(
                f"{file}: rejoined the text of {len(rejoined)} rows that spilled into unnamed "
                f"columns: line {first_few(rejoined, 3)}."
            )

    def _is_header(self, line: Line) -> bool:
        """Joined files repeat their header, each with its byte order mark."""
        text = line.source or "".join(map(str, line.cells))
        if self._numbered or self._header_word not in text.lower():
            return False
        names = [cell_text(cell).strip('\ufeff"') for cell in line.cells]
        keys = [column_key(name) for name in names]
        if keys[: len(self._keys)] == self._keys:
            return len(self._names) > 1 or self._names[0] in names
        if len(self._wanted_keys) > 1 and self._wanted_keys.issubset(keys):
            raise InputError(
                f"{self._where(line)}: a second header, with other columns or another order "
                f"({first_few(names)}). Give the joined files the same columns."
            )
        return False

    def _rejoin(self, line: Line) -> list[Any]:
        last, width = len(self._keys) - 1, len(self._header.cells)
        if not self._rejoins or any(map(cell_text, line.cells[width:])):
            raise InputError(
                f"{self._where(line)}: more cells than the header's {last + 1} columns. "
                "Quote text that holds the delimiter, or name the extra column."
            )
        pieces = list(line.written()[last:])
        while not pieces[-1].strip():
            pieces.pop()
        return [*line.cells[:last], self._delimiter.join(pieces)]

    def _as_wide_as_header(self, cells: Sequence[Any]) -> list[Any]:
        width, blank = len(self._header.cells), "" if self._delimiter else None
        return [*cells[:width], *[blank] * (width - len(cells))]

    def _where(self, line: Line) -> str:
        return f"{self._file}, {self._unit} {line.number}"
