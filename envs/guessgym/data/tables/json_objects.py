"""JSON objects one after another (JSONL), in a list, or in a list under one key."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from guessgym.data.decoding import Decoded
from guessgym.data.tables.columns import Columns
from guessgym.data.tables.original import NewColumn, Original
from guessgym.data.tables.rows import Row, Table
from guessgym.errors import InputError
from guessgym.limits import MAX_JSON_DEPTH

_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_TOO_DEEP = f"JSON nested over the limit of {MAX_JSON_DEPTH} levels."


def json_table(
    file: Path, decoded: Decoded, columns: Columns, verbatim: bool
) -> tuple[Table, Original | None]:
    rows: list[Row] = []
    records, ends = [], []
    names: dict[str, None] = {}  # any object may leave a key out, the first too
    for number, record, unit, end in _records(file, decoded.text, columns):
        if not isinstance(record, dict):
            raise InputError(f"{file}, {unit} {number}: expected a JSON object.")
        if sum(1 for _ in _levels(record)) > MAX_JSON_DEPTH:
            raise InputError(f"{file}, {unit} {number}: {_TOO_DEEP}")
        row = Row.of(file, number, record, unit)
        if row.repeated:
            columns.refuse_repeats(row.where, row.repeated)
        rows.append(row)
        names |= dict.fromkeys(record)
        if verbatim:
            records.append(record)
            ends.append(end)
    if names and columns.missing(names):
        first = next(row for row in rows if row.cells)
        raise columns.error(first.where, list(names), _nesting_hint(first, columns.missing(names)))
    cells: Iterator[Sequence[Any]] = ([record.get(name) for name in names] for record in records)
    table = Table(list(names), ((row, next(cells, ())) for row in rows))
    suffix = file.suffix.lower() if file.suffix.lower() in (".jsonl", ".ndjson") else None
    if not (suffix and all(ends)):
        return table, None
    return table, Original(suffix, lambda _, added: _with_keys(decoded, ends, added))


def _with_keys(decoded: Decoded, ends: Sequence[int], added: Sequence[NewColumn]) -> bytes:
    """Puts text before each closing brace, since parsing rounds numbers and forgets spelling."""
    pieces, start = [], 0
    for at, end in enumerate(ends):
        before = decoded.text[start : end - 1].rstrip()
        new = json.dumps({column.name: column.values[at] for column in added}, ensure_ascii=False)
        pieces += [before, "" if before.endswith("{") else ", ", new[1:]]
        start = end
    return decoded.encode_alike("".join(pieces) + decoded.text[start:])


def _levels(value: Any) -> Iterator[list[Any]]:
    """The lists and objects at each depth of `value`, without recursion."""
    level = [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        yield level
        level = [v for item in level for v in (item.values() if isinstance(item, dict) else item)]


def _nesting_hint(row: Row, missing: list[str]) -> str:
    for column, cell in row.cells.items():
        inner = {key for level in _levels(cell) for o in level if isinstance(o, dict) for key in o}
        if len(Columns(missing).missing(inner)) < len(missing):
            return (
                f"The data is nested inside {column!r}, and only flat objects are read. "
                "From Label Studio, export JSON-MIN or CSV."
            )
    return ""


def _records(file: Path, text: str, columns: Columns) -> Iterator[tuple[int, Any, str, int]]:
    """Each with its number, the unit of that, and where it ends if it is in no list."""
    decoder = json.JSONDecoder(strict=False)
    position, counted, line = 0, 0, 1
    while (position := _SEPARATORS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # An unfinished JSONL row fails only where the next one starts.
            one_line_row = text.startswith('{"', counted)
            at = line if one_line_row else error.lineno
            raise InputError(f"{file}, line {at}: broken JSON ({error.msg}).") from None
        except RecursionError:
            raise InputError(f"{file}, line {line}: {_TOO_DEEP}") from None
        except ValueError as error:
            raise InputError(f"{file}, line {line}: unreadable JSON ({error}).") from None
        if isinstance(value, dict) and counted < 8 and columns.missing(value):
            lists = [
                v for v in value.values() if v and isinstance(v, list) and isinstance(v[0], dict)
            ]
            alone = _SEPARATORS.fullmatch(text, position)
            if len(lists) == 1 and (alone or not columns.missing(lists[0][0])):
                value = lists[0]
        if isinstance(value, list):
            yield from ((number, record, "item", 0) for number, record in enumerate(value, 1))
        else:
            yield line, value, "line", position
