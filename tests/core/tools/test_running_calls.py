"""Where calls run, in what order, and within which limits."""

import asyncio
import contextvars
import functools
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from guessgym.errors import InputError
from guessgym.tools.threads import needs_calling_thread
from guessgym.tools.toolbox import MAX_RESULT_CHARS, Toolbox
from job_play import call, outcomes

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
DATABASE = sqlite3.connect(":memory:")
NEIGHBOUR = types.ModuleType("neighbour")
NEIGHBOUR.cursor = DATABASE.cursor()
LONG_TABLE = [[number] for number in range(5000)]
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"


def tool(function):
    function.__doc__ = "A tool."
    return function


def test_an_episodes_calls_keep_their_order_and_context_wherever_they_run():
    trail = contextvars.ContextVar("trail")
    trail.set("caller")

    def extend(name):
        trail.set(f"{trail.get()} {name}")
        return trail.get()

    @tool
    def slow():
        time.sleep(0.02)
        return extend("slow")

    @tool
    async def waiting():
        await asyncio.sleep(0)
        return extend("waiting")

    @tool
    def asking():
        return extend(DATABASE.execute("SELECT 'asking'").fetchone()[0])

    session = Toolbox([slow, waiting, asking]).start_episode({})
    session.begin([call("slow"), call("waiting"), call("asking"), call("slow")])()
    [last] = session.begin([call("waiting")])()
    assert last.content == "caller slow waiting asking slow waiting"
    assert trail.get() == "caller"


def test_episodes_wait_side_by_side_from_their_first_call():
    everyone = threading.Barrier(8, timeout=10)

    @tool
    def meet():
        return everyone.wait()

    toolbox = Toolbox([meet])
    waits = [toolbox.start_episode({}).begin([call("meet")]) for _ in range(8)]
    assert sorted(wait()[0].content for wait in waits) == list("01234567")


def test_a_call_that_fails_runs_once():
    runs = []

    @tool
    def post():
        runs.append(1)
        time.sleep(0.02)
        raise LookupError("no such thread")

    results = outcomes([post], call("post"), call("post"))
    assert [result.content for result in results] == ["Error: LookupError: no such thread"] * 2
    assert len(runs) == 2


@functools.cache
def connected():
    return sqlite3.connect(":memory:")


class Store:
    def __init__(self, database):
        self.database = database

    def ask(self):
        return self.database


class Ledger:
    def reset(self):
        self.database = sqlite3.connect(":memory:")

    def ask(self):
        return self.database


def marked():
    pass


marked.on_calling_thread = True


@pytest.mark.parametrize(
    ("function", "stays"),
    [
        (lambda: DATABASE, True),
        (lambda: [NEIGHBOUR.cursor for _ in "x"], True),
        (lambda: connected(), True),
        (Store(DATABASE).ask, True),
        (lambda: (LONG_TABLE, connected()), True),
        (lambda: signal.alarm(0), True),
        (Ledger().ask, True),
        (marked, True),
        (Store({"rows": [1]}).ask, False),
        (lambda: subprocess.run(["true"]), False),
        (lambda: time.sleep(1), False),
    ],
)
def test_only_a_tool_that_uses_sqlite_or_signals_stays_on_the_calling_thread(function, stays):
    assert needs_calling_thread(function) is stays


def test_threads_that_share_a_toolbox_get_their_own_answers():
    cursor = sqlite3.connect(":memory:", check_same_thread=False).cursor()

    def echo(number: int):
        """Echo.

        Args:
            number: Any.
        """
        cursor.execute("SELECT ?", [number])
        time.sleep(0.001)
        return cursor.fetchone()[0]

    toolbox = Toolbox([echo])

    def ask(number):
        return toolbox.start_episode({}).begin([call("echo", number=number)])()[0].content

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(ask, range(40))) == [str(number) for number in range(40)]


RELEASED = threading.Event()


@tool
def stuck():
    RELEASED.wait(30)


@tool
async def stuck_async():
    await asyncio.sleep(30)


@tool
def stuck_in_a_query():
    DATABASE.execute(ENDLESS)


@tool
def stuck_beside_a_query():
    while DATABASE:
        try:  # noqa: SIM105
            time.sleep(30)
        except Exception:
            pass


@pytest.mark.parametrize("function", [stuck, stuck_async, stuck_in_a_query, stuck_beside_a_query])
def test_a_call_fails_at_the_time_limit_and_the_episode_goes_on(function):
    handler = signal.getsignal(signal.SIGALRM)
    RELEASED.clear()
    with pytest.warns(UserWarning, match="--tool_timeout"):
        late, other = outcomes([function], call(function.__name__), call("other"), timeout=0.1)
    RELEASED.set()
    assert late.failed and "no result within 0.1 s" in late.content
    assert "no tool other" in other.content
    assert signal.getsignal(signal.SIGALRM) == handler


def test_an_endless_query_is_stopped_on_a_servers_thread_too():
    @tool
    def count():
        database = sqlite3.connect(":memory:")
        database.execute(ENDLESS)

    with ThreadPoolExecutor(1) as thread:
        [outcome] = thread.submit(outcomes, [count], call("count"), timeout=0.1).result()
    assert "no result within" in outcome.content


@pytest.mark.slow
def test_a_program_ends_though_its_tools_never_do():
    program = '''
import asyncio, time
from guessgym.calls import tool_call
from guessgym.tools.toolbox import Toolbox
def plain():
    """Sleep."""
    time.sleep(1000)
async def handed_off():
    """Sleep."""
    await asyncio.to_thread(time.sleep, 1000)
session = Toolbox([plain, handed_off], timeout=0.2).start_episode({})
calls = [tool_call(0, 0, name, {}) for name in ("plain", "handed_off")]
print([outcome.failed for outcome in session.begin(calls)()])
'''
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=100)
    assert (ended.returncode, ended.stdout.strip()) == (0, b"[True, True]")


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), "60"])
def test_a_time_limit_must_be_a_positive_number(timeout):
    with pytest.raises(InputError, match="--tool_timeout"):
        Toolbox([], timeout=timeout)


def test_a_huge_result_is_refused_and_a_huge_error_is_cut():
    @tool
    def fits():
        return "x" * MAX_RESULT_CHARS

    @tool
    def huge():
        return ["x" * 5_000_000]

    @tool
    def raising():
        raise ValueError("x" * 5_000_000)

    whole, refused, error = outcomes([fits, huge, raising], *map(call, ["fits", "huge", "raising"]))
    assert len(whole.content) == MAX_RESULT_CHARS and not whole.failed
    assert refused.failed and refused.content.endswith("limit of 100,000 characters")
    assert error.failed and len(error.content) < 3000


@tool
def leave():
    sys.exit(0)


@tool
async def leave_async():
    sys.exit(0)


@tool
async def leave_in_a_task():
    await asyncio.gather(leave_async())


@pytest.mark.parametrize("function", [leave, leave_async, leave_in_a_task])
def test_a_tool_that_exits_is_an_error_and_later_tools_still_run(function):
    @tool
    async def stay():
        return "here"

    with pytest.raises(InputError, match=rf"{function.__name__} called sys.exit\(0\)"):
        outcomes([function], call(function.__name__))
    assert outcomes([stay], call("stay"))[0].content == "here"
