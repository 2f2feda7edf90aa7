"""What it takes to give a file back as it came, with more columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from guessgym.data.tables.rows import Row


class NewColumn(NamedTuple):
    name: str
    kind: type[str] | type[float]
    values: Sequence[Any]  # one for each row; None leaves the cell empty


class Original(NamedTuple):
    """`with_columns` takes the rows' numbers, and gives a file whose name may end in `suffix`."""

    suffix: str
    with_columns: Callable[[Sequence[int], Sequence[NewColumn]], bytes]


class WholeTable(NamedTuple):
    """The header as written, the untouched cells of every row below it, and those rows."""

    header: list[str]
    cells: list[list[Any]]
    rows: Sequence[Row] = ()
    original: Original | None = None


def new_cells(
    header_number: int, numbers: Sequence[int], added: Sequence[NewColumn]
) -> dict[int, Sequence[Any]]:
    """By row number. A file that has no header, whose number is 0, gets none."""
    names = {header_number: [column.name for column in added]} if header_number else {}
    values = zip(*(column.values for column in added), strict=True)
    return {**names, **dict(zip(numbers, values, strict=True))}
