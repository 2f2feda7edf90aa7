"""Leaving out the row of totals with which a spreadsheet's table often ends."""

import re
from collections.abc import Iterable, Iterator

from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.rows import Row
from guessgym.errors import warn

_TOTAL = re.compile(
    r"(?:(?:grand |sub-?)?totals?|sum|celkem|součet|spolu|summe|gesamt|totale|totaal|suma|razem"
    r"|итого|合计|合計)(?:[\s:(]+\d[\d\s.,]*+(?:\w+\)?|\))?)?:?",
    re.IGNORECASE,
)
_AMOUNT = re.compile(r"[-+($€£\s]*+\d[\d\s.,']*+[%$€£)]?")


def without_closing_total(rows: Iterable[Row]) -> Iterator[Row]:
    """Yield the rows that are not blank, except a last one such as `Total,45`, and warn of that.

    Such a row is data if it is the only row, or if there is another like it further up.
    """
    held_back = None
    rows_seen = 0
    totals_seen = 0
    for row in rows:
        if row.is_blank():
            continue
        rows_seen += 1
        if held_back:
            yield held_back
            held_back = None
        if not _is_total(row):
            yield row
            continue
        totals_seen += 1
        if rows_seen == 1 or totals_seen > 1:
            yield row
        else:
            held_back = row
    if held_back:
        warn(f"{held_back.where}: skipped a closing row of totals. If it is data, move it up.")


def _is_total(row: Row) -> bool:
    """Tell whether the row's first text is a word such as Total, and all the rest are numbers."""
    texts = filter(None, map(cell_text, row.cells.values()))
    if not _TOTAL.fullmatch(next(texts)):
        return False
    return all(_AMOUNT.fullmatch(text) for text in texts)
