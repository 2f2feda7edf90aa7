"""A table as it is opened, and what it takes to give its file back with more columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from guessgym.data.decoding import TextEncoding
from guessgym.data.tables.rows import Row


class NewColumn(NamedTuple):
    """A column to add to a table. It has a value for each row, and None leaves a cell empty."""

    name: str
    kind: type[str] | type[float]
    values: Sequence[str | float | None]


class Original(NamedTuple):
    """The file that a table came from.

    `with_columns` takes the numbers of the table's rows and the new columns, and returns the
    content of a file whose name may end in `suffix`. That is text if the file has an `encoding`.
    """

    suffix: str
    with_columns: Callable[[Sequence[int], Sequence[NewColumn]], str | bytes]
    encoding: TextEncoding | None = None


class Table(NamedTuple):
    """What each format's reader returns. Read `verbatim`, a row comes with its untouched cells."""

    header: list[str]
    rows: Iterator[tuple[Row, Sequence[object]]]
    original: Original | None = None


class WholeTable(NamedTuple):
    """The header as written, the untouched cells of every row below it, and those rows."""

    header: list[str]
    cells: Sequence[Sequence[object]]
    rows: Sequence[Row] = ()
    original: Original | None = None


def new_cells(
    header_number: int, row_numbers: Sequence[int], added: Sequence[NewColumn]
) -> dict[int, Sequence[object]]:
    """Return the cells to add, by the number of their line or row in the file.

    The `header_number` of a file without a header is 0, and such a file gets no names.
    """
    cells: dict[int, Sequence[object]] = {}
    if header_number:
        cells[header_number] = [column.name for column in added]
    for index, number in enumerate(row_numbers):
        cells[number] = [column.values[index] for column in added]
    return cells
