"""Parquet files, with the class names that `datasets` stores in them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guessgym.data.decoding import check_unpacked_size
from guessgym.data.tables.columns import Columns, column_key, repeated_keys
from guessgym.data.tables.original import Original
from guessgym.data.tables.parquet_writing import parquet_with_columns
from guessgym.data.tables.rows import ClassNames, Row, Table
from guessgym.errors import InputError
from guessgym.limits import MAX_PARQUET_ROWS

_MEASURED_AT_ONCE = 32  # rows; few, since each may be huge


def parquet_table(file: Path, columns: Columns, verbatim: bool) -> tuple[Table, Original | None]:
    import pyarrow.parquet

    with _damage_reported(file):
        source = pyarrow.parquet.ParquetFile(file)
        names = source.schema_arrow.names
        if columns.missing(names):
            raise columns.error(file, names)
        _check_size(file, source)
        stored = json.loads((source.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    classes = class_names(stored.get("info", {}).get("features", {}))
    keys = [column_key(name) for name in names]
    repeated = repeated_keys(keys)
    columns.refuse_repeats(file, repeated)

    def rows() -> Iterator[tuple[Row, Sequence[Any]]]:
        for number, cells in enumerate(_cells(file, source), 1):
            record = dict(zip(keys, cells, strict=True))
            yield Row(file, number, record, "row", None, names, repeated, classes).checked(), cells

    if not verbatim:
        return Table(names, rows()), None
    data = file.read_bytes()
    original = Original(".parquet", lambda _, added: parquet_with_columns(data, added))
    return Table(names, rows()), original


def class_names(features: Mapping[str, Any]) -> ClassNames:
    """The names of each column that `datasets` describes as a ClassLabel, or as a list of them."""
    found = {}
    for column, feature in features.items():
        item = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            found[column_key(column)] = item.get("names") or ()
    return found


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{file}: not a readable Parquet file ({error}).") from None


def _check_size(file: Path, source: Any) -> None:
    """The declared size counts a repeated value once, so the real one is measured as well."""
    import pyarrow

    if source.metadata.num_rows > MAX_PARQUET_ROWS:
        raise InputError(f"{file}: over the limit of {MAX_PARQUET_ROWS:,} rows.")
    groups = map(source.metadata.row_group, range(source.num_row_groups))
    check_unpacked_size(file, sum(group.total_byte_size for group in groups))
    size = 0
    for batch in source.iter_batches(_MEASURED_AT_ONCE, use_threads=False):
        for column in batch.columns:
            encoded = isinstance(column, pyarrow.DictionaryArray)
            size += (column.dictionary_decode() if encoded else column).nbytes
        check_unpacked_size(file, size)


def _cells(file: Path, source: Any) -> Iterator[Sequence[Any]]:
    with _damage_reported(file):
        for batch in source.iter_batches(1024):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
