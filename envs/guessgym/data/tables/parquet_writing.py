"""Writing Parquet: a new file, or more columns in a user's."""

import io
from collections.abc import Sequence
from typing import Any

from guessgym.data.tables.cells import written_text
from guessgym.data.tables.original import NewColumn


def new_parquet(
    names: Sequence[str], rows: Sequence[Sequence[Any]], added: Sequence[NewColumn]
) -> bytes:
    import pyarrow

    columns = list(zip(*rows, strict=True)) or [()] * len(names)
    return _saved(pyarrow.table(list(map(_column, columns)), list(map(written_text, names))), added)


def parquet_with_columns(data: bytes, added: Sequence[NewColumn]) -> bytes:
    from pyarrow.parquet import ParquetFile

    source = ParquetFile(io.BytesIO(data))
    table = source.read()
    # Spark's timestamps reach the year 9999, and wrap around when read as nanoseconds.
    if int96 := [column.path for column in source.schema if column.physical_type == "INT96"]:
        coarse = ParquetFile(io.BytesIO(data), coerce_int96_timestamp_unit="us")
        part = coarse.read(int96)
        if not source.read(int96).cast(part.schema, safe=False).equals(part):
            table = coarse.read()
    codec = source.metadata.row_group(0).column(0).compression if table.num_rows else "SNAPPY"
    compression = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}.get(codec, codec)
    return _saved(
        table, added, compression=compression, use_deprecated_int96_timestamps=bool(int96)
    )


def _saved(table: Any, added: Sequence[NewColumn] = (), **options: Any) -> bytes:
    import pyarrow.parquet

    for name, kind, values in added:
        arrow_type = pyarrow.string() if kind is str else pyarrow.float64()
        table = table.append_column(name, pyarrow.array(values, arrow_type))
    pyarrow.parquet.write_table(table, stream := io.BytesIO(), **options)
    return stream.getvalue()


def _column(cells: Sequence[Any]) -> Any:
    import pyarrow

    try:
        column = pyarrow.array(cells)
        _saved(pyarrow.table([column], ["trial"]))  # Arrow holds more than Parquet, such as {}
    except (pyarrow.ArrowException, OverflowError, TypeError, UnicodeError):
        return pyarrow.array([None if cell is None else written_text(cell) for cell in cells])
    return column
