"""Writing a new xlsx workbook, and what that format can hold."""

import io
import math
import re
from collections.abc import Sequence
from datetime import date, time, timedelta

from guessgym.data.tables.cells import written_text
from guessgym.errors import InputError

_MAX_ROWS = 2**20
_MAX_COLUMNS = 2**14
_MAX_CELL_CHARS = 2**15 - 1
_MAX_EXACT_INTEGER = 10**15 - 1
_FIRST_YEAR = 1900
# What XML cannot hold, and an underscore that would be read as the start of an escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def new_workbook(rows: Sequence[Sequence[object]]) -> bytes:
    """Return a workbook whose one sheet holds the rows."""
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    check_sheet_size(len(rows), len(rows[0]))
    # All are checked first, since a sheet that is left half written keeps a temporary file open.
    storable_rows = []
    for number, row in enumerate(rows, 1):
        storable_rows.append([storable(value, number) for value in row])

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in storable_rows:
        cells = [WriteOnlyCell(sheet, value) for value in row]
        for cell in cells:
            if isinstance(cell.value, str):
                cell.data_type = "s"  # not a formula or an error
        sheet.append(cells)
    stream = io.BytesIO()
    workbook.save(stream)
    return stream.getvalue()


def storable(value: object, row_number: int) -> object:
    """Return the value itself if a cell can hold it, or else its escaped text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if _has_own_cell_type(value):
        return value
    text = _NEEDS_ESCAPE.sub(lambda char: f"_x{ord(char[0]):04X}_", written_text(value))
    length = len(text.encode("utf-16-le")) // 2  # Excel counts an emoji twice
    if length > _MAX_CELL_CHARS:
        raise InputError(
            f"xlsx holds {_MAX_CELL_CHARS:,} characters a cell, and row {row_number} has more. "
            "Write CSV, JSONL or Parquet."
        )
    return text


def check_sheet_size(rows: int, columns: int) -> None:
    """Refuse a table that is larger than a sheet."""
    if rows > _MAX_ROWS or columns > _MAX_COLUMNS:
        raise InputError(
            f"xlsx holds {_MAX_ROWS:,} rows and {_MAX_COLUMNS:,} columns, and this table has more. "
            "Write CSV, JSONL or Parquet."
        )


def _has_own_cell_type(value: object) -> bool:
    """Tell whether xlsx stores the value exactly, as a number, a date or a time."""
    if isinstance(value, int):
        return abs(value) <= _MAX_EXACT_INTEGER
    if isinstance(value, float):
        return math.isfinite(value)
    if getattr(value, "tzinfo", None):
        return False
    if isinstance(value, date):
        return value.year >= _FIRST_YEAR
    return isinstance(value, time | timedelta)
