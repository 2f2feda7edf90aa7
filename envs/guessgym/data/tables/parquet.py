"""Reading Parquet files, with the class names that `datasets` stores in them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from guessgym.data.tables.columns import Columns, column_key, repeated_keys
from guessgym.data.tables.original import NewColumn, Original, Table
from guessgym.data.tables.parquet_writing import parquet_with_columns
from guessgym.data.tables.rows import ClassNames, Row
from guessgym.errors import InputError
from guessgym.limits import MAX_PARQUET_ROWS, check_unpacked_size

if TYPE_CHECKING:  # pyarrow is slow to import, so only the functions that use it do
    from pyarrow.parquet import ParquetFile

_ROWS_MEASURED_AT_ONCE = 32  # few, since each may be huge
_ROWS_READ_AT_ONCE = 1024


def parquet_table(file: Path, columns: Columns, verbatim: bool) -> Table:
    """Open a Parquet file as a table."""
    import pyarrow.parquet

    with _damage_reported(file):
        source = pyarrow.parquet.ParquetFile(file)
        names = source.schema_arrow.names
        if columns.missing(names):
            raise columns.error(file, names)
        _check_size(file, source)
        classes = _stored_class_names(source)
    keys = [column_key(name) for name in names]
    repeated = repeated_keys(keys)
    columns.refuse_repeats(file, repeated)

    def rows() -> Iterator[tuple[Row, Sequence[object]]]:
        for number, cells in enumerate(_cells(file, source), 1):
            record = dict(zip(keys, cells, strict=True))
            row = Row(
                file, number, record, "row", written=names, repeated=repeated, class_names=classes
            )
            yield row, cells

    return Table(names, rows(), _original(file) if verbatim else None)


def class_names(features: Mapping[str, object]) -> ClassNames:
    """Return the classes of each column that `datasets` calls a ClassLabel, or a list of those."""
    classes = {}
    for column, feature in features.items():
        item = _item_of(feature)
        if isinstance(item, dict) and item.get("_type") == "ClassLabel":
            classes[column_key(column)] = item.get("names") or ()
    return classes


def _item_of(feature: object) -> object:
    """Return the feature of a list's items, in either of its two forms, or else the feature."""
    if isinstance(feature, list):
        return feature[0]
    if isinstance(feature, dict):
        return feature.get("feature", feature)
    return feature


def _stored_class_names(source: "ParquetFile") -> ClassNames:
    metadata = source.schema_arrow.metadata or {}
    stored = json.loads(metadata.get(b"huggingface", "{}"))
    return class_names(stored.get("info", {}).get("features", {}))


def _original(file: Path) -> Original:
    data = file.read_bytes()

    def with_columns(row_numbers: Sequence[int], added: Sequence[NewColumn]) -> bytes:
        return parquet_with_columns(data, added)

    return Original(".parquet", with_columns)


@contextmanager
def _damage_reported(file: Path) -> Iterator[None]:
    """Turn what pyarrow raises on a damaged file into an `InputError`."""
    import pyarrow

    try:
        yield
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{file}: not a readable Parquet file ({error}).") from None


def _check_size(file: Path, source: "ParquetFile") -> None:
    """Refuse a file with too many rows, or one that unpacks to too many bytes."""
    import pyarrow

    if source.metadata.num_rows > MAX_PARQUET_ROWS:
        raise InputError(f"{file}: over the limit of {MAX_PARQUET_ROWS:,} rows.")
    groups = [source.metadata.row_group(index) for index in range(source.num_row_groups)]
    check_unpacked_size(file, sum(group.total_byte_size for group in groups))

    # That declared size counts a repeated value once, so the real one is measured as well.
    size = 0
    for batch in source.iter_batches(_ROWS_MEASURED_AT_ONCE, use_threads=False):
        for column in batch.columns:
            if isinstance(column, pyarrow.DictionaryArray):
                size += column.dictionary_decode().nbytes
            else:
                size += column.nbytes
        check_unpacked_size(file, size)


def _cells(file: Path, source: "ParquetFile") -> Iterator[Sequence[object]]:
    """Yield each row's cells as Python values."""
    with _damage_reported(file):
        for batch in source.iter_batches(_ROWS_READ_AT_ONCE):
            columns = [column.to_pylist() for column in batch.columns]
            yield from zip(*columns, strict=True)
