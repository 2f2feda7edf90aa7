"""Finding the header among the first lines of a CSV file or a sheet."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.columns import Columns
from guessgym.errors import InputError

HEADER_SEARCH_LINES = 30


class Line(NamedTuple):
    """The cells of one record of a CSV file, or of one row of a sheet."""

    number: int  # 0 for the header that we give to a file without one
    cells: Sequence[object]
    source: str = ""  # the text that `cells` were parsed from
    delimiter: str = ""

    def written(self) -> Sequence[object]:
        """Return the cells with their leading spaces, which parsing skips to find a quote."""
        if not self.source:
            return self.cells
        reader = csv.reader(io.StringIO(self.source, newline=""), delimiter=self.delimiter)
        spaced_cells = next(reader)
        if len(spaced_cells) != len(self.cells):
            return self.cells
        return [
            spaced if spaced.lstrip(" ") == parsed else parsed
            for spaced, parsed in zip(spaced_cells, self.cells, strict=True)
        ]


def named_header(head: Sequence[Line], columns: Columns) -> Line | None:
    """Return the first of the lines in `head` that names all the columns."""
    lines = _without_blank_lines(head)
    for line, below in zip_longest(lines, lines[1:]):
        if not columns.missing(line.cells) and not _is_numeric_data(line, below, columns):
            return line
    return None


def given_header(head: Sequence[Line], columns: Columns) -> Line | None:
    """Make a header for a file without one, from the columns' numbers or from the task's guess."""
    lines = _without_blank_lines(head)
    if not lines:
        return None
    if columns.numbers:
        names = [str(number) for number in range(1, _commonest_width(lines) + 1)]
        return None if columns.missing(names) else Line(0, names)
    if not columns.headerless:
        return None
    guessed = columns.headerless([cell_text(cell) for cell in lines[0].cells])
    return Line(0, guessed) if guessed else None


def no_header(file: Path, head: Sequence[Line], columns: Columns, unit: str) -> InputError:
    """Return the error for a file without the columns. It shows the line most like a header."""
    if columns.numbers:
        return InputError(f"{file}: no column {max(columns.numbers)}, by name or by number.")

    def unlikeness(line: Line) -> tuple[int, bool, int]:
        return len(columns.missing(line.cells)), len(line.cells) < 2, line.number

    nearest = min(head, key=unlikeness, default=Line(1, []))
    return columns.error(f"{file}, {unit} {nearest.number}", nearest.cells, columns.hint)


def _without_blank_lines(lines: Sequence[Line]) -> list[Line]:
    return [line for line in lines if any(map(cell_text, line.cells))]


def _commonest_width(lines: Sequence[Line]) -> int:
    """Return the number of cells that most lines have. A tie goes to the larger."""
    counts = Counter(len(line.cells) for line in lines)
    return max(counts, key=lambda width: (counts[width], width))


def _is_numeric_data(line: Line, below: Line | None, columns: Columns) -> bool:
    """Tell whether a line holds the wanted columns' numbers only by chance, as its data.

    Under a real header such as `id,2,1`, the wanted columns hold words.
    """
    if not columns.numbers or max(columns.numbers) > len(line.cells):
        return False
    if below is None:
        return True
    positions = [at for at in columns.positions(line.cells) if at < len(below.cells)]
    text_below = "".join(cell_text(below.cells[at]) for at in positions)
    return not any(char.isalpha() for char in text_below)
