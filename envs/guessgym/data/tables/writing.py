"""Writing a table with more columns: as the file that it came from, or in another format."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from guessgym.data.decoding import TextEncoding, codec_named
from guessgym.data.tables.cells import without_lone_surrogates
from guessgym.data.tables.delimited_writing import delimited_text
from guessgym.data.tables.original import NewColumn, WholeTable
from guessgym.data.tables.parquet_writing import new_parquet
from guessgym.data.tables.xlsx_writing import new_workbook
from guessgym.errors import DataWarning, InputError
from guessgym.files import json_line, write_atomically

_SUFFIXES_OF_NEW_FILES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


def write_table(
    path: Path, table: WholeTable, added: Sequence[NewColumn], encoding: str | None = None
) -> None:
    """Write the table and the new columns, in the format that the suffix of `path` names.

    A text file is written in `encoding`. Without one, it keeps the encoding of the table's own
    file if the format is the same, and is UTF-8 otherwise.
    """
    write_atomically(path, _content(path, table, added, encoding))


def check_writable(
    path: Path, table: WholeTable, added: Sequence[NewColumn], encoding: str | None = None
) -> None:
    """Rehearse `write_table` before the work is done. `added` stands in for its result."""
    if path.is_dir():
        raise InputError(f"{path}: a folder, not a file.")
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        content = _content(path, table, added, encoding)
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}).") from None


def distinct_names(header: Iterable[str], key: Callable[[str], str] = str) -> list[str]:
    """Return the names, with `_2`, `_3` and so on after each one whose `key` is already taken."""
    names = []
    taken = set()
    for name in header:
        distinct = name
        copy_number = 1
        while key(distinct) in taken:
            copy_number += 1
            distinct = f"{name}_{copy_number}"
        names.append(distinct)
        taken.add(key(distinct))
    return names


def _content(
    path: Path, table: WholeTable, added: Sequence[NewColumn], encoding: str | None
) -> bytes:
    """Return the bytes that `write_table` writes."""
    suffix = path.suffix.lower()
    text_encoding = TextEncoding("utf-8")
    try:
        if table.original and table.original.suffix == suffix:
            content = table.original.with_columns([row.number for row in table.rows], added)
            text_encoding = table.original.encoding or text_encoding
        else:
            content = _converted(suffix, table, added)
        if isinstance(content, bytes):
            return content
        if encoding and codec_named(encoding).name != text_encoding.name:
            text_encoding = TextEncoding(encoding)
        return text_encoding.encode(content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _converted(suffix: str, table: WholeTable, added: Sequence[NewColumn]) -> str | bytes:
    """Return the content of a new file that holds the table alone."""
    if suffix not in _SUFFIXES_OF_NEW_FILES:
        raise InputError(f"the output's name must end in {', '.join(_SUFFIXES_OF_NEW_FILES)}.")
    if suffix == ".parquet":
        return new_parquet(distinct_names(table.header), table.cells, added)

    header = [*table.header, *(column.name for column in added)]
    rows = []
    for index, cells in enumerate(table.cells):
        rows.append([*cells, *(column.values[index] for column in added)])
    if suffix == ".xlsx":
        return new_workbook([header, *rows])
    if suffix == ".jsonl":
        names = distinct_names(header)
        lines = [json_line(dict(zip(names, row, strict=True))) for row in rows]
        return without_lone_surrogates("".join(lines))
    return delimited_text([header, *rows], "," if suffix == ".csv" else "\t")
