"""Making rows of the lines below a header, which CSV files and sheets have in common."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.columns import Columns, column_key, header_keys, repeated_keys
from guessgym.data.tables.header import Line
from guessgym.data.tables.original import Original, Table
from guessgym.data.tables.rows import Row
from guessgym.data.tables.totals import without_closing_total
from guessgym.errors import InputError, first_few, warn

_DECIMAL_MARKS = {",": ".", ";": ","}  # by delimiter
_UNNAMED = re.compile(r"|unnamed:_\d+")  # the second is how pandas saves the first


class Grid:
    """A header, and how the lines below it are read. A sheet has no delimiter."""

    def __init__(self, file: Path, header: Line, columns: Columns, delimiter: str = "") -> None:
        self._file = file
        self._header = header
        self._delimiter = delimiter
        self._unit = "line" if delimiter else "row"
        self._is_numbered = bool(columns.numbers) and not header.number

        keys = header_keys(header.cells)
        wanted = [] if columns.missing(header.cells) else columns.positions(header.cells)
        self._text_may_spill = bool(delimiter) and columns.text_first and _may_spill(keys, wanted)
        if self._text_may_spill:
            del keys[wanted[0] + 1 :]
        while keys and not keys[-1]:
            keys.pop()
        self._keys = keys
        self._wanted_keys = {keys[at] for at in wanted}
        self._names = [name for name in map(cell_text, header.cells[: len(keys)]) if name]
        self._repeated = repeated_keys(keys)
        columns.refuse_repeats(self._where(header), self._repeated)

        # Searching a line for one word is much cheaper than reading each cell as a name.
        first_name = str(header.cells[wanted[0] if wanted else 0])
        self._header_word = re.split(r"[\s_-]", first_name.strip().lower())[0]

    def table(
        self, lines: Iterable[Line], verbatim: bool, original: Original | None = None
    ) -> Table:
        """Make a table of a file's lines. Those down to the header are passed over."""
        names = ["" if name is None else str(name) for name in self._header.written()]
        body = (line for line in lines if line.number > self._header.number)
        if verbatim:
            rows = self._rows(body, verbatim=True)
            return Table(names, ((row, self._untouched(line)) for row, line in rows), original)
        data = (line for line in body if not self._repeats_header(line))
        data_rows = (row for row, _ in self._rows(data, verbatim=False))
        return Table(names, ((row, ()) for row in without_closing_total(data_rows)))

    def _rows(self, lines: Iterable[Line], verbatim: bool) -> Iterator[tuple[Row, Line]]:
        """Yield each line's row, with the line."""
        width = len(self._keys)
        # A sheet's cells cannot have spilled, so those beside its table are notes, and can stay.
        keeps_notes = verbatim and not self._delimiter
        rejoined = []
        for line in lines:
            cells = line.cells
            if len(cells) > width and not keeps_notes and any(map(cell_text, cells[width:])):
                cells = self._rejoin(line)
                rejoined.append(line.number)
            yield self._row(line.number, cells[:width]), line
        if rejoined:
            warn(
                f"{self._file}: rejoined the text of {len(rejoined)} rows that spilled into "
                f"unnamed columns: line {first_few(rejoined, 3)}."
            )

    def _row(self, number: int, cells: Sequence[object]) -> Row:
        record = dict(zip_longest(self._keys, cells))
        record.pop("", None)  # the columns without a name
        return Row(
            self._file,
            number,
            record,
            self._unit,
            decimal_mark=_DECIMAL_MARKS.get(self._delimiter),
            written=self._names,
            repeated=self._repeated,
        )

    def _repeats_header(self, line: Line) -> bool:
        """Tell whether a line is the header again, as where two files were joined."""
        text = line.source or "".join(map(str, line.cells))
        if self._is_numbered or self._header_word not in text.lower():
            return False
        # The second file's byte order mark stands before the first name, and hides its quotes.
        names = [cell_text(cell).strip('\ufeff"') for cell in line.cells]
        keys = [column_key(name) for name in names]
        if keys[: len(self._keys)] == self._keys:
            # In a single column, the same word in another case is more likely a text.
            return len(self._names) > 1 or self._names[0] in names
        if len(self._wanted_keys) > 1 and self._wanted_keys.issubset(keys):
            raise InputError(
                f"{self._where(line)}: a second header, with other columns or another order "
                f"({first_few(names)}). Give the joined files the same columns."
            )
        return False

    def _rejoin(self, line: Line) -> list[object]:
        """Return the line's cells, with the pieces of its spilled text in one cell again."""
        is_wider_than_header = any(map(cell_text, line.cells[len(self._header.cells) :]))
        if not self._text_may_spill or is_wider_than_header:
            raise InputError(
                f"{self._where(line)}: more cells than the header's {len(self._keys)} columns. "
                "Quote text that holds the delimiter, or name the extra column."
            )
        text_at = len(self._keys) - 1
        pieces = [str(cell) for cell in line.written()[text_at:]]
        while not pieces[-1].strip():
            pieces.pop()
        return [*line.cells[:text_at], self._delimiter.join(pieces)]

    def _untouched(self, line: Line) -> list[object]:
        """Return the line's cells as written, cut or padded to the header's width."""
        width = len(self._header.cells)
        cells = list(line.written()[:width])
        blank = "" if self._delimiter else None
        return cells + [blank] * (width - len(cells))

    def _where(self, line: Line) -> str:
        return f"{self._file}, {self._unit} {line.number}"


def _may_spill(keys: Sequence[str], wanted: Sequence[int]) -> bool:
    """Tell whether only unnamed columns follow the text, which is the first of `wanted`.

    A spreadsheet that opens text with unquoted delimiters spreads it over such columns.
    """
    if not wanted or wanted[0] != max(wanted):
        return False
    after_text = keys[wanted[0] + 1 :]
    return bool(after_text) and all(_UNNAMED.fullmatch(key) for key in after_text)
