"""The one sheet of a workbook that holds the table."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from guessgym.data.decoding import check_unpacked_size
from guessgym.data.tables.columns import Columns
from guessgym.data.tables.grid import (
    HEADER_SEARCH_LINES,
    Grid,
    Line,
    given_header,
    named_header,
    no_header,
)
from guessgym.data.tables.original import NewColumn, Original, new_cells
from guessgym.data.tables.rows import Table
from guessgym.data.tables.xlsx_writing import workbook_with_columns
from guessgym.errors import InputError

# Excel writes a carriage return as _x000D_. openpyxl has already undone the escape of a literal
# underscore, so its `unescape` would also change text such as scan_x0041_.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")


def xlsx_table(file: Path, columns: Columns, verbatim: bool) -> tuple[Table, Original | None]:
    import openpyxl

    data = io.BytesIO(file.read_bytes())
    with _damage_reported(file):
        check_unpacked_size(file, sum(part.file_size for part in zipfile.ZipFile(data).infolist()))
        sheets = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
    heads = {sheet: list(islice(_lines(file, sheet), HEADER_SEARCH_LINES)) for sheet in sheets}
    headers = {
        sheet: header
        for sheet, head in heads.items()
        if (header := named_header(head, columns) or given_header(head, columns))
    }
    if not headers:
        raise no_header(file, list(chain(*heads.values())), columns, "row")
    if len(headers) > 1:
        titles = " and ".join(repr(sheet.title) for sheet in headers)
        raise InputError(f"{file}: sheets {titles} each hold such a table. Keep one.")
    [(sheet, header)] = headers.items()
    if not verbatim:
        return Grid(file, header, columns).table(_lines(file, sheet), verbatim), None
    lines = list(_lines(file, sheet))
    while all(cell is None for cell in lines[-1].cells):  # rows that only have a format
        lines.pop()
    width = max(len(line.cells) for line in lines if line.number >= header.number)
    padded = header._replace(cells=[*header.cells, *[None] * (width - len(header.cells))])

    def with_columns(numbers: Sequence[int], added: Sequence[NewColumn]) -> bytes:
        cells = new_cells(header.number, numbers, added)
        return workbook_with_columns(data.getvalue(), sheet._worksheet_path, header.number, cells)

    suffix = file.suffix.lower() if file.suffix.lower() in (".xlsm", ".xltx") else ".xlsx"
    return Grid(file, padded, columns).table(lines, verbatim), Original(suffix, with_columns)


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # those of zip, zlib, XML and openpyxl have no common base
        cause = str(error).partition("\n")[0]
        raise InputError(f"{file}: not a readable xlsx file ({cause}).") from None


def _lines(file: Path, sheet: Any) -> Iterator[Line]:
    """The sheet's rows. A cell that is merged over several of them is in each."""
    with _damage_reported(file):
        sheet.reset_dimensions()  # some writers declare fewer rows than they hold
        merges = _merges(sheet)
        spanning: dict[int, tuple[Any, int]] = {}  # by column: the value and its last row
        for number, values in enumerate(sheet.values, 1):
            cells = [_unescaped(value) for value in values]
            for column, last in merges.get(number, ()):
                if column < len(cells):
                    spanning[column] = cells[column], last
            for column, (value, last) in spanning.items():
                if number <= last:
                    cells += [None] * (column + 1 - len(cells))
                    cells[column] = value
            yield Line(number, cells)


def _merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the first column and the last row of each merged range."""
    from openpyxl.utils import column_index_from_string

    merges = defaultdict(list)
    with sheet._get_source() as source:  # openpyxl tells them only with the whole book in memory
        for letters, first, last in _MERGED_RANGE.findall(source.read()):
            merges[int(first)].append((column_index_from_string(letters.decode()) - 1, int(last)))
    return merges


def _unescaped(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
