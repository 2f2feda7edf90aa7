"""The one table reader: JSONL, JSON, CSV, TSV, Parquet and xlsx, as people save them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from guessgym.data.decoding import checked_file, read_decoded
from guessgym.data.tables.columns import Columns, HeaderGuess, column_key
from guessgym.data.tables.delimited import delimited_table
from guessgym.data.tables.json_objects import json_table
from guessgym.data.tables.original import Original, WholeTable
from guessgym.data.tables.parquet import parquet_table
from guessgym.data.tables.rows import Row, Table
from guessgym.data.tables.xlsx import xlsx_table
from guessgym.errors import InputError

__all__ = ["SUFFIXES", "Columns", "Row", "column_key", "read_grid", "read_table", "stream_rows"]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".xlsx")
_JSON_START = re.compile(r"\s*[{\[]")


def read_table(
    path: str | Path,
    columns: Sequence[str | Sequence[str]],
    headerless: HeaderGuess | None = None,
) -> list[Row]:
    """Read a table that has `columns`; an entry may list several names for one column.

    The format is told from the content. `headerless` names the columns of a file that has no
    header, given its first row, or returns None.
    """
    return list(stream_rows(path, Columns(columns, headerless)))


def stream_rows(path: str | Path, columns: Columns, encoding: str | None = None) -> Iterator[Row]:
    """The rows that are not blank, one at a time."""
    file, found = checked_file(path), False
    table, _ = _open(file, columns, encoding, verbatim=False)
    for row, _ in table.rows:
        if not row.is_blank():
            found = True
            yield row
    if not found:
        raise InputError(f"{file}: no rows.")


def read_grid(
    path: str | Path, columns: Sequence[str | Sequence[str]], encoding: str | None = None
) -> WholeTable:
    """A table that is to be written again.

    Blank rows and repeated headers stay in place, and each row is as wide as the header. The first
    of `columns` is the text, which is rejoined in the `Row` if it spilled into unnamed columns.
    """
    hint = 'If the file has no header, give the column by its number, such as "1".'
    wanted = Columns(columns, text_first=True, hint=hint)
    table, original = _open(checked_file(path), wanted, encoding, verbatim=True)
    pairs = list(table.rows)
    cells, rows = [list(cells) for _, cells in pairs], [row for row, _ in pairs]
    return WholeTable(table.header, cells, rows, original)


def _open(
    file: Path, columns: Columns, encoding: str | None, verbatim: bool
) -> tuple[Table, Original | None]:
    with file.open("rb") as stream:
        magic = stream.read(4)
    suffix = file.suffix.lower()
    if magic == b"PAR1" or suffix == ".parquet":
        return parquet_table(file, columns, verbatim)
    if magic == b"PK\x03\x04":
        return xlsx_table(file, columns, verbatim)
    if magic == b"\xd0\xcf\x11\xe0":
        raise InputError(f"{file}: an old or encrypted Excel file. Save it as xlsx or CSV.")
    decoded = read_decoded(file, encoding)
    text = decoded.text
    if not text or text.isspace():
        raise InputError(f"{file}: no rows.")
    looks_like_json = suffix not in (".csv", ".tsv") and _JSON_START.match(text)
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        return json_table(file, decoded, columns, verbatim)
    return delimited_table(file, decoded, columns, verbatim)
