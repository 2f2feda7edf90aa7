"""The reward `sql:FILE`: the reply, run on that SQLite file, gives the answer's rows."""

import atexit
import json
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from guessgym.background import on_own_thread
from guessgym.errors import InputError
from guessgym.rewards import sql_worker
from guessgym.rewards.reward import AnswerReward, Attempt
from guessgym.task import Example

MAX_SECONDS = 10.0  # for the rare query that is slow in few steps
_CREDIT_FOR_RUNNING = 0.1
_SIGNIFICANT_DIGITS = 10  # the last digits of a sum depend on the order of its terms
_TABLES = """SELECT sql FROM sqlite_master
WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite!_%' ESCAPE '!'"""

Rows = Counter[tuple[object, ...]]


class QueryFailed(Exception):
    """A query is invalid, is no SELECT, or passed a limit."""


class SqlReward(AnswerReward):
    """Gives 1 for the right rows in any order, and a little for any other query that runs."""

    name = "sql"

    def __init__(self, file: Path) -> None:
        self._database = _Database(file)
        self._rows_by_answer: dict[str, Rows] = {}
        tables = "\n".join(self._database.tables)
        self.system_prompt = f"Reply with one SQLite query and nothing else.\n\n{tables}"

    def check_answer(self, example: Example) -> None:
        """Refuse an answer that is neither a list of rows nor a query that runs."""
        self._wanted_rows(example)

    def answer_is_reply(self, example: Example) -> bool:
        """Return whether the answer is a query, and not its rows."""
        return not example.answer.lstrip().startswith("[")

    def score(self, attempt: Attempt) -> float:
        """Run the reply, and compare its rows. Repeats count only if the answer has some."""
        wanted = self._wanted_rows(attempt.example)
        try:
            given = self._database.rows_of(attempt.reply)
        except QueryFailed:
            return 0.0
        if wanted.total() == len(wanted):
            given = Counter(set(given))
        return 1.0 if given == wanted else _CREDIT_FOR_RUNNING

    def close(self) -> None:
        """Stop the process that runs queries."""
        self._database.close()

    def _wanted_rows(self, example: Example) -> Rows:
        if example.answer not in self._rows_by_answer:
            self._rows_by_answer[example.answer] = self._read_answer(example)
        return self._rows_by_answer[example.answer]

    def _read_answer(self, example: Example) -> Rows:
        expected = (
            f"{example.where}: the answer must be a query, or a list of rows such as [[1, 2]]"
        )
        try:
            if self.answer_is_reply(example):
                return self._database.rows_of(example.answer)
            rows = json.loads(example.answer)
        except (QueryFailed, ValueError, RecursionError) as error:
            raise InputError(f"{expected} ({error}).") from None
        if not all(map(_is_row, rows)):
            raise InputError(f"{expected}.")
        return _counted(rows)


class _Database:
    """A SQLite file, and the process of `sql_worker.py` that reads it."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise InputError(f"{file}: no such file.")
        self._file = file
        self._uri = f"{file.resolve().as_uri()}?mode=ro"
        self._worker: subprocess.Popen[bytes] | None = None
        self._lock = threading.RLock()
        try:
            with closing(sqlite3.connect(self._uri, uri=True)) as database:
                self.tables = [" ".join(sql.split()) for (sql,) in database.execute(_TABLES)]
        except sqlite3.Error as error:
            raise InputError(f"{file}: SQLite cannot read it ({error}).") from None
        if not self.tables:
            raise InputError(f"{file}: this database has no tables.")

    def rows_of(self, query: str) -> Rows:
        """Return a query's rows, or raise `QueryFailed`."""
        with self._lock:
            try:
                result = self._ask_worker(query)
            except BaseException:
                self.close()  # or its late answer would be taken for the next query's
                raise
        if "error" in result:
            raise QueryFailed(result["error"])
        return _counted(result["rows"])

    def close(self) -> None:
        """Kill the worker. The next query starts another."""
        with self._lock:
            if self._worker:
                atexit.unregister(self.close)
                with self._worker as worker:
                    worker.kill()
                self._worker = None

    def _ask_worker(self, query: str) -> dict[str, list[list[object]]]:
        if not self._worker:
            command = [sys.executable, "-I", "-S", sql_worker.__file__, self._uri]
            # In a session of its own, it prints no traceback at the terminal's Ctrl-C.
            self._worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
            atexit.register(self.close)
        assert self._worker.stdin and self._worker.stdout
        self._worker.stdin.write(f"{json.dumps(query)}\n".encode())
        self._worker.stdin.flush()
        try:
            line = on_own_thread(self._worker.stdout.readline).result(MAX_SECONDS)
        except TimeoutError:
            raise QueryFailed(f"it took over {MAX_SECONDS:g} s") from None
        if not line:
            raise InputError(f"{self._file}: the process that runs its queries has stopped.")
        return dict(json.loads(line))


def _is_row(row: object) -> bool:
    return isinstance(row, list) and not any(isinstance(cell, list | dict) for cell in row)


def _counted(rows: Sequence[Sequence[object]]) -> Rows:
    return Counter(tuple(map(_rounded, row)) for row in rows)


def _rounded(cell: object) -> object:
    if isinstance(cell, float) and not cell.is_integer():
        return float(f"{cell:.{_SIGNIFICANT_DIGITS}g}")
    return cell
