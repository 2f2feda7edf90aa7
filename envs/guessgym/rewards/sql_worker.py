"""Runs queries on a SQLite file, in a process of its own so that it can be limited and killed.

Run as a script, with the file's URI as its argument. Each line of input is a query, as a JSON
string. Each line of output is a JSON object with the query's `rows`, or with an `error`.
"""

import json
import re
import sqlite3
import sys
from contextlib import closing

MAX_STEPS = 50_000_000  # of SQLite's virtual machine; a count is the same on every computer
MAX_MEMORY_BYTES = 256 * 2**20
MAX_ROWS = 10_000
MAX_RESULT_BYTES = 10 * 2**20

_BEGINS_AS_SELECT = re.compile(r"(?:\s|--[^\n]*\n|/\*.*?\*/)*+(?:SELECT|WITH)\b", re.I | re.S)
_READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)


def rows_of(uri: str, query: str) -> list[object]:
    """Return the rows of one SELECT, or raise why it is refused."""
    if not _BEGINS_AS_SELECT.match(query):
        raise ValueError("only a SELECT is allowed")
    with closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute(f"PRAGMA hard_heap_limit = {MAX_MEMORY_BYTES}")
        database.execute("PRAGMA temp_store = MEMORY")  # or a large sort would fill the disk
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RESULT_BYTES)
        database.set_authorizer(_allow_only_reading)
        database.set_progress_handler(lambda: True, MAX_STEPS)  # True interrupts the query
        rows: list[object] = []
        size = 0
        for row in database.execute(query):
            rows.append(row)
            size += sum(len(cell) for cell in row if isinstance(cell, str | bytes))
            if len(rows) > MAX_ROWS or size > MAX_RESULT_BYTES:
                raise ValueError(f"it gives over {MAX_ROWS:,} rows or {MAX_RESULT_BYTES:,} bytes")
        return rows


def _allow_only_reading(action: int, *details: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READING else sqlite3.SQLITE_DENY


def main(uri: str) -> None:
    """Answer queries until the input ends."""
    for line in sys.stdin:
        result: dict[str, object]
        try:
            result = {"rows": rows_of(uri, json.loads(line))}
        except (sqlite3.Error, ValueError, MemoryError) as error:
            result = {"error": str(error) or "out of memory"}
        print(json.dumps(result, default=bytes.hex), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
