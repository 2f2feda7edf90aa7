"""Numbers in a job's CSV file or spreadsheet, where the user does not choose a cell's type."""

import json
import math
from collections.abc import Sequence

from guessgym.errors import first_few, warn

_STRAY_CELLS = 0.2  # of a column; so few that are no numbers are probably slips


class _EqualsItsText:
    """Makes a number equal to its own text too, so that `reply == answer` holds for "7" and 7."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return other == str(self)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


class _WrittenInt(_EqualsItsText, int):
    pass


class _WrittenFloat(_EqualsItsText, float):
    pass


def typed_column(name: str, cells: Sequence[object], places: Sequence[str]) -> list[object]:
    """Return the column as numbers if every cell is one. Otherwise its texts stay texts."""
    numbers = [_number_in(cell) for cell in cells]
    strays = [place for place, number in zip(places, numbers, strict=True) if number is None]
    if not strays:
        return list(numbers)
    saved_as_text = any(
        isinstance(cell, str) and number is not None
        for cell, number in zip(cells, numbers, strict=True)
    )
    if saved_as_text and len(strays) <= _STRAY_CELLS * len(cells):
        warn(f"{first_few(strays, 3)}: {name!r} is no plain number, so the whole column is text.")
    return [
        cell if isinstance(cell, str) or number is None else number
        for cell, number in zip(cells, numbers, strict=True)
    ]


def _number_in(cell: object) -> float | None:
    """Return the cell's number. A text has one if it reads back as written: 12, but not 007."""
    number = cell
    if isinstance(cell, str):
        try:
            number = json.loads(cell.strip())
        except (ValueError, RecursionError):
            return None
        if str(number) != cell.strip():
            return None
    if type(number) is int:
        return _WrittenInt(number)
    if type(number) is float and math.isfinite(number):
        return _WrittenFloat(number)
    return None
