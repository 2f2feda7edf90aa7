"""Reading the one sheet of a workbook that holds the table."""

import io
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from guessgym.data.tables.columns import Columns
from guessgym.data.tables.grid import Grid
from guessgym.data.tables.header import (
    HEADER_SEARCH_LINES,
    Line,
    given_header,
    named_header,
    no_header,
)
from guessgym.data.tables.original import NewColumn, Original, Table, new_cells
from guessgym.data.tables.xlsx_editing import workbook_with_columns
from guessgym.errors import InputError
from guessgym.limits import check_unpacked_size

if TYPE_CHECKING:  # openpyxl is slow to import, so only the functions that use it do
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet as Sheet

# Excel writes a carriage return as _x000D_. openpyxl has already undone the escape of a literal
# underscore, so its `unescape` would also change text such as scan_x0041_.
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")


class _Merge(NamedTuple):
    """A merged range: the index of its first column, and the number of its last row."""

    column: int
    last_row: int


def xlsx_table(file: Path, columns: Columns, verbatim: bool) -> Table:
    """Open a workbook as a table."""
    data = file.read_bytes()
    sheet, header = _sheet_with_table(file, _sheets(file, data), columns)
    if not verbatim:
        return Grid(file, header, columns).table(_lines(file, sheet), verbatim)

    lines = list(_lines(file, sheet))
    while all(cell is None for cell in lines[-1].cells):  # rows that only have a format
        lines.pop()
    width = max(len(line.cells) for line in lines if line.number >= header.number)
    padding = [None] * (width - len(header.cells))
    padded_header = Line(header.number, [*header.cells, *padding])

    def with_columns(row_numbers: Sequence[int], added: Sequence[NewColumn]) -> bytes:
        cells = new_cells(header.number, row_numbers, added)
        return workbook_with_columns(data, sheet._worksheet_path, header.number, cells)

    suffix = file.suffix.lower()
    if suffix not in (".xlsm", ".xltx"):
        suffix = ".xlsx"
    return Grid(file, padded_header, columns).table(lines, verbatim, Original(suffix, with_columns))


def _sheets(file: Path, data: bytes) -> list["Sheet"]:
    import openpyxl

    with _damage_reported(file):
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if not any(part.filename.startswith("xl/") for part in parts):
            raise InputError(
                f"{file}: not a table that can be read, but a zip archive or another kind of "
                "document. Unpack it, or save it as xlsx or CSV."
            )
        check_unpacked_size(file, sum(part.file_size for part in parts))
        workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        return workbook.worksheets


def _sheet_with_table(
    file: Path, sheets: Sequence["Sheet"], columns: Columns
) -> tuple["Sheet", Line]:
    """Return the only sheet that has the columns, and its header."""
    heads = [list(islice(_lines(file, sheet), HEADER_SEARCH_LINES)) for sheet in sheets]
    found = []
    for sheet, head in zip(sheets, heads, strict=True):
        header = named_header(head, columns) or given_header(head, columns)
        if header:
            found.append((sheet, header))
    if not found:
        raise no_header(file, list(chain(*heads)), columns, "row")
    if len(found) > 1:
        titles = " and ".join(repr(sheet.title) for sheet, _ in found)
        raise InputError(f"{file}: sheets {titles} each hold such a table. Keep one.")
    return found[0]


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    """Turn what a damaged workbook raises into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # those of zip, zlib, XML and openpyxl have no common base
        cause = str(error).partition("\n")[0]
        raise InputError(f"{file}: not a readable xlsx file ({cause}).") from None


def _lines(file: Path, sheet: "Sheet") -> Iterator[Line]:
    """Yield the sheet's rows. A cell that is merged over several of them is in each."""
    with _damage_reported(file):
        sheet.reset_dimensions()  # some writers declare fewer rows than they hold
        merges = _merges_by_first_row(sheet)
        open_merges: dict[_Merge, object] = {}  # those that reach this row, with their values
        for number, values in enumerate(sheet.values, 1):
            cells = [_unescaped(value) for value in values]
            for merge in merges.get(number, ()):
                if merge.column < len(cells):
                    open_merges[merge] = cells[merge.column]
            for merge, value in list(open_merges.items()):
                cells += [None] * (merge.column + 1 - len(cells))
                cells[merge.column] = value
                if number >= merge.last_row:
                    del open_merges[merge]
            yield Line(number, cells)


def _merges_by_first_row(sheet: "Sheet") -> dict[int, list[_Merge]]:
    from openpyxl.utils import column_index_from_string

    with sheet._get_source() as source:  # openpyxl tells them only with the whole book in memory
        ranges = _MERGED_RANGE.findall(source.read())
    merges = defaultdict(list)
    for letters, first_row, last_row in ranges:
        column = column_index_from_string(letters.decode()) - 1
        merges[int(first_row)].append(_Merge(column, int(last_row)))
    return merges


def _unescaped(value: object) -> object:
    if not isinstance(value, str):
        return value
    return _ESCAPED_CONTROL.sub(lambda escape: chr(int(escape[1], 16)), value)
