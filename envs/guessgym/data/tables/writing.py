"""Writing a table with more columns: as the file that it came from, or in another format."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from guessgym.data.tables.delimited_writing import delimited_text
from guessgym.data.tables.original import NewColumn, WholeTable
from guessgym.data.tables.parquet_writing import new_parquet
from guessgym.data.tables.xlsx_writing import new_workbook
from guessgym.errors import DataWarning, InputError
from guessgym.files import json_line, write_atomically

_NEW_FILES = (".csv", ".tsv", ".xlsx", ".jsonl", ".parquet")


def check_writable(path: Path, table: WholeTable, added: Sequence[NewColumn]) -> None:
    """A rehearsal of `write_table`, before the work whose result `added` stands in for."""
    if path.is_dir():
        raise InputError(f"{path}: a folder, not a file.")
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        content = _content(path, table, added)
    folder = path.resolve().parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as stream:
            stream.write(content)
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}).") from None


def write_table(path: Path, table: WholeTable, added: Sequence[NewColumn]) -> None:
    write_atomically(path, _content(path, table, added))


def distinct_names(header: Iterable[str], key: Callable[[str], str] = str) -> list[str]:
    names: dict[str, str] = {}
    for name in header:
        numbered = (f"{name}_{n}" if n > 1 else name for n in range(1, len(names) + 2))
        free = next(free for free in numbered if key(free) not in names)
        names[key(free)] = free
    return list(names.values())


def _content(path: Path, table: WholeTable, added: Sequence[NewColumn]) -> bytes:
    suffix = path.suffix.lower()
    try:
        if table.original and table.original.suffix == suffix:
            return table.original.with_columns([row.number for row in table.rows], added)
        return _converted(suffix, table, added)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _converted(suffix: str, table: WholeTable, added: Sequence[NewColumn]) -> bytes:
    if suffix not in _NEW_FILES:
        raise InputError(f"the output's name must end in {', '.join(_NEW_FILES)}.")
    if suffix == ".parquet":
        return new_parquet(distinct_names(table.header), table.cells, added)
    header = [*table.header, *(column.name for column in added)]
    values = (column.values for column in added)
    rows = [[*cells, *new] for cells, *new in zip(table.cells, *values, strict=True)]
    if suffix == ".xlsx":
        return new_workbook([header, *rows])
    if suffix == ".jsonl":
        names = distinct_names(header)
        text = "".join(json_line(dict(zip(names, row, strict=True))) for row in rows)
    else:
        text = delimited_text([header, *rows], "," if suffix == ".csv" else "\t")
    return text.encode(errors="backslashreplace")
