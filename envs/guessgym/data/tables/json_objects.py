"""Reading JSON objects: one after another (JSONL), in a list, or in a list under one key."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from guessgym.data.decoding import Decoded
from guessgym.data.tables.columns import Columns
from guessgym.data.tables.original import NewColumn, Original, Table
from guessgym.data.tables.rows import Row
from guessgym.errors import InputError
from guessgym.limits import MAX_JSON_DEPTH

_START_OF_VALUE = re.compile(r"[^\s,\ufeff]")
_TOO_DEEP = f"JSON nested over the limit of {MAX_JSON_DEPTH} levels."


class _Record(NamedTuple):
    """A value that should be a row, and its place in the file."""

    value: object
    unit: str  # "line", or "item" in a list
    number: int
    end: int | None = None  # where it ends in the text, unless it is in a list


def json_table(file: Path, decoded: Decoded, columns: Columns, verbatim: bool) -> Table:
    """Open a JSON or JSONL file as a table, whose columns are all the keys that any object has."""
    rows = []
    objects = []
    ends = []
    names: dict[str, None] = {}  # an ordered set
    for record in _records(file, decoded.text, columns):
        json_object = _checked_object(file, record)
        row = Row.of(file, record.number, json_object, record.unit)
        if row.repeated:
            columns.refuse_repeats(row.where, row.repeated)
        rows.append(row)
        names |= dict.fromkeys(json_object)
        if verbatim:
            objects.append(json_object)
            ends.append(record.end)

    header = list(names)
    missing = columns.missing(header)
    if header and missing:
        first = next(row for row in rows if row.cells)
        raise columns.error(first.where, header, _nesting_hint(first, missing))
    if not verbatim:
        return Table(header, ((row, ()) for row in rows))
    cells = ([json_object.get(name) for name in header] for json_object in objects)
    return Table(header, zip(rows, cells, strict=True), _original(file, decoded, ends))


def _checked_object(file: Path, record: _Record) -> Mapping[str, object]:
    if not isinstance(record.value, dict):
        raise InputError(f"{file}, {record.unit} {record.number}: expected a JSON object.")
    if len(list(_levels(record.value))) > MAX_JSON_DEPTH:
        raise InputError(f"{file}, {record.unit} {record.number}: {_TOO_DEEP}")
    return record.value


def _original(file: Path, decoded: Decoded, ends: Sequence[int | None]) -> Original | None:
    """Return a JSONL file's original. Objects that stand in a list have none."""
    suffix = file.suffix.lower()
    known_ends = [end for end in ends if end is not None]
    if suffix not in (".jsonl", ".ndjson") or len(known_ends) < len(ends):
        return None

    def with_columns(row_numbers: Sequence[int], added: Sequence[NewColumn]) -> str:
        return _with_keys(decoded.text, known_ends, added)

    return Original(suffix, with_columns, decoded.encoding)


def _with_keys(text: str, ends: Sequence[int], added: Sequence[NewColumn]) -> str:
    """Put the new keys before each object's closing brace.

    The text is edited, since parsing it would round its numbers and forget its spelling.
    """
    pieces = []
    start = 0
    for index, end in enumerate(ends):
        unclosed = text[start : end - 1].rstrip()
        separator = "" if unclosed.endswith("{") else ", "
        new = {column.name: column.values[index] for column in added}
        pieces += [unclosed, separator, json.dumps(new, ensure_ascii=False).removeprefix("{")]
        start = end
    return "".join(pieces) + text[start:]


def _levels(value: object) -> Iterator[list[object]]:
    """Yield the lists and objects at each depth of `value`, without recursion."""
    level: list[object] = [value] if isinstance(value, (dict, list)) else []
    while level:
        yield level
        children: list[object] = []
        for parent in level:
            if isinstance(parent, dict):
                children += parent.values()
            elif isinstance(parent, list):
                children += parent
        level = [child for child in children if isinstance(child, (dict, list))]


def _nesting_hint(row: Row, missing: Sequence[str]) -> str:
    """Return advice if a missing column is a key somewhere inside one of the row's cells."""
    for column, cell in row.cells.items():
        inner_keys: set[str] = set()
        for level in _levels(cell):
            inner_keys.update(*(item for item in level if isinstance(item, dict)))
        if len(Columns(missing).missing(inner_keys)) < len(missing):
            return (
                f"The data is nested inside {column!r}, and only flat objects are read. "
                "From Label Studio, export JSON-MIN or CSV."
            )
    return ""


def _records(file: Path, text: str, columns: Columns) -> Iterator[_Record]:
    """Yield the file's top-level values. A list stands for its items."""
    decoder = json.JSONDecoder(strict=False)
    line = 1
    counted_to = 0
    is_first = True
    found = _START_OF_VALUE.search(text)
    while found:
        start = found.start()
        line += text.count("\n", counted_to, start)
        counted_to = start
        value, end = _parse_at(decoder, text, start, file, line)
        found = _START_OF_VALUE.search(text, end)

        if is_first and isinstance(value, dict) and columns.missing(value):
            value = _wrapped_rows(value, columns, is_whole_file=found is None) or value
        is_first = False
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield _Record(item, "item", number)
        else:
            yield _Record(value, "line", line, end)


def _parse_at(
    decoder: json.JSONDecoder, text: str, start: int, file: Path, line: int
) -> tuple[object, int]:
    """Return the value that begins at `start`, which is on `line`, and where it ends."""
    try:
        return decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        # An unfinished JSONL row fails only where the next one starts.
        is_one_line_row = text.startswith('{"', start)
        broken_line = line if is_one_line_row else error.lineno
        raise InputError(f"{file}, line {broken_line}: broken JSON ({error.msg}).") from None
    except RecursionError:
        raise InputError(f"{file}, line {line}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise InputError(f"{file}, line {line}: unreadable JSON ({error}).") from None


def _wrapped_rows(
    wrapper: Mapping[str, object], columns: Columns, is_whole_file: bool
) -> list[object] | None:
    """Return the rows of an object such as `{"version": 1, "rows": [...]}`, if it is one."""
    lists = [
        value
        for value in wrapper.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(lists) != 1:
        return None
    [rows] = lists
    if is_whole_file or not columns.missing(rows[0]):
        return rows
    return None
