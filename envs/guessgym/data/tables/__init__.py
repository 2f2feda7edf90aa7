"""The one table reader, for JSONL, JSON, CSV, TSV, Parquet and xlsx as people save them.

Each format has a module that opens a file as a `Table`. A table is read in one of two ways:
for its data, as tasks do, or `verbatim`, which keeps every row and cell so that `writing.py` can
give the file back with more columns.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from guessgym.data.decoding import read_decoded
from guessgym.data.tables.columns import Columns, HeaderGuess, column_key
from guessgym.data.tables.delimited import delimited_table
from guessgym.data.tables.json_objects import json_table
from guessgym.data.tables.original import Table, WholeTable
from guessgym.data.tables.parquet import parquet_table
from guessgym.data.tables.rows import Row
from guessgym.data.tables.xlsx import xlsx_table
from guessgym.errors import InputError
from guessgym.limits import checked_file

__all__ = ["SUFFIXES", "Columns", "Row", "column_key", "read_grid", "read_table", "stream_rows"]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_JSON_START = re.compile(r"\s*[{\[]")
# How a file of each format begins.
_PARQUET = b"PAR1"
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PDF = b"%PDF"


def read_table(
    path: str | Path,
    columns: Sequence[str | Sequence[str]],
    headerless: HeaderGuess | None = None,
    encoding: str | None = None,
) -> list[Row]:
    """Read a table that has `columns`. An entry of those may list several names for one column.

    The format is told from the content. `headerless` is given the first row of a file that has no
    header, and returns the columns' names or None. `encoding` is that of a text file which is not
    UTF-8 and has no byte order mark.
    """
    return list(stream_rows(path, Columns(columns, headerless), encoding))


def stream_rows(path: str | Path, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    """Yield a table's rows one at a time, leaving out the blank ones."""
    file = checked_file(path)
    is_empty = True
    for row, _ in _open(file, columns, encoding, verbatim=False).rows:
        if not row.is_blank():
            is_empty = False
            yield row
    if is_empty:
        raise InputError(f"{file}: no rows.")


def read_grid(
    path: str | Path, columns: Sequence[str | Sequence[str]], encoding: str | None = None
) -> WholeTable:
    """Read a table that is to be written again.

    Blank rows and repeated headers stay in place, and each row is as wide as the header. The first
    of `columns` is the text, which is rejoined in the `Row` if it spilled into unnamed columns.
    """
    hint = 'If the file has no header, give the column by its number, such as "1".'
    wanted = Columns(columns, text_first=True, hint=hint)
    table = _open(checked_file(path), wanted, encoding, verbatim=True)
    rows = []
    untouched_cells = []
    for row, cells in table.rows:
        rows.append(row)
        untouched_cells.append(list(cells))
    return WholeTable(table.header, untouched_cells, rows, table.original)


def _open(file: Path, columns: Columns, encoding: str | None, verbatim: bool) -> Table:
    """Open the file with the reader of its format."""
    with file.open("rb") as stream:
        signature = stream.read(4)
    suffix = file.suffix.lower()
    if signature == _PDF:
        raise InputError(f"{file}: not a table, but a PDF. Save the data as CSV or xlsx.")
    if signature == _OLD_OFFICE:
        raise InputError(
            f"{file}: not a table that can be read, but an old or encrypted Excel or Office file. "
            "Save it as xlsx or CSV."
        )
    if signature == _PARQUET or suffix == ".parquet":
        return parquet_table(file, columns, verbatim)
    if signature == _ZIP:
        return xlsx_table(file, columns, verbatim)

    decoded = read_decoded(file, encoding, "table")
    if not decoded.text or decoded.text.isspace():
        raise InputError(f"{file}: no rows.")
    if _is_json(suffix, decoded.text):
        return json_table(file, decoded, columns, verbatim)
    return delimited_table(file, decoded, columns, verbatim)


def _is_json(suffix: str, text: str) -> bool:
    if suffix in (".json", ".jsonl", ".ndjson"):
        return True
    if suffix in (".csv", ".tsv"):
        return False
    return bool(_JSON_START.match(text))
