"""Writing Parquet: a new file, or more columns in a user's."""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from guessgym.data.tables.cells import written_text
from guessgym.data.tables.original import NewColumn

if TYPE_CHECKING:  # pyarrow is slow to import, so only the functions that use it do
    import pyarrow
    from pyarrow.parquet import ParquetFile

# The kinds of compression that pyarrow reports under one name and takes under another.
_COMPRESSION_NAMES = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}


def new_parquet(
    names: Sequence[str], rows: Sequence[Sequence[object]], added: Sequence[NewColumn]
) -> bytes:
    """Return a Parquet file of the rows, followed by the new columns."""
    import pyarrow

    columns = [_column([row[at] for row in rows]) for at in range(len(names))]
    table = pyarrow.table(columns, [written_text(name) for name in names])
    return _saved(_with_columns(table, added))


def parquet_with_columns(data: bytes, added: Sequence[NewColumn]) -> bytes:
    """Return a user's Parquet file with more columns, and with its own types and compression."""
    from pyarrow.parquet import ParquetFile

    source = ParquetFile(io.BytesIO(data))
    table = source.read()
    # Spark's INT96 timestamps reach the year 9999, and wrap around when read as nanoseconds.
    timestamps = [column.path for column in source.schema if column.physical_type == "INT96"]
    if timestamps:
        in_microseconds = ParquetFile(io.BytesIO(data), coerce_int96_timestamp_unit="us")
        coarse = in_microseconds.read(timestamps)
        fine = source.read(timestamps)
        if not fine.cast(coarse.schema, safe=False).equals(coarse):
            table = in_microseconds.read()
    return _saved(
        _with_columns(table, added),
        compression=_compression_of(source),
        use_deprecated_int96_timestamps=bool(timestamps),
    )


def _compression_of(source: "ParquetFile") -> str:
    if not source.metadata.num_rows:
        return "SNAPPY"
    name = source.metadata.row_group(0).column(0).compression
    return _COMPRESSION_NAMES.get(name, name)


def _with_columns(table: "pyarrow.Table", added: Sequence[NewColumn]) -> "pyarrow.Table":
    import pyarrow

    for column in added:
        arrow_type = pyarrow.string() if column.kind is str else pyarrow.float64()
        table = table.append_column(column.name, pyarrow.array(column.values, arrow_type))
    return table


def _saved(table: "pyarrow.Table", **options: object) -> bytes:
    import pyarrow.parquet

    stream = io.BytesIO()
    pyarrow.parquet.write_table(table, stream, **options)
    return stream.getvalue()


def _column(cells: Sequence[object]) -> "pyarrow.Array":
    """Return the cells in their own type if Parquet can hold them so, and else as text."""
    import pyarrow

    try:
        column = pyarrow.array(cells)
        _saved(pyarrow.table([column], ["trial"]))  # Arrow holds more than Parquet, such as {}
    except (pyarrow.ArrowException, OverflowError, TypeError, UnicodeError):
        return pyarrow.array([None if cell is None else written_text(cell) for cell in cells])
    return column
