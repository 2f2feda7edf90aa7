"""A job as a user would write it, named in tests as `tests/support/job_files.py:name`."""

import asyncio
import sqlite3
import threading
import time

_DATABASE = sqlite3.connect(":memory:")


def price(item: str, count: int = 1) -> dict:
    """The price of an item.

    Args:
        item: Its name.
        count: How many,
            by default one.
    """
    return {"price": {"a": 1, "b": 2}[item] * count}


async def stock(item: str) -> str:
    """How many are left.

    Args:
        item: Its name.
    """
    await asyncio.sleep(0.01)
    return f"many {item}"


class Crowd:
    now = most = 0


def slow(item: str) -> str:
    """Waits.

    Args:
        item: Anything.
    """
    Crowd.now += 1
    Crowd.most = max(Crowd.most, Crowd.now)
    time.sleep(0.05)
    Crowd.now -= 1
    return str(Crowd.most)


def slow_query(item: str) -> str:
    """Waits, and asks SQLite.

    Args:
        item: Anything.
    """
    time.sleep(0.02)
    return _DATABASE.execute("select ?", [item]).fetchone()[0]


def no_hints(item):
    """Lacks them.

    Args:
        item: Its name.
    """


def no_args_section(item: str):
    """Lacks it."""


def correct(completions, answer, **_):
    assert threading.current_thread() is threading.main_thread()
    finals = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [float(final == str(wanted)) for final, wanted in zip(finals, answer, strict=True)]


async def success(completions, log_metric, log_extra, **_):
    log_metric("batch", len(completions))
    log_extra("size", [len(completion) for completion in completions])
    return [0.5] * len(completions)


def odd_rows(answer, **_):
    return [1.0 if wanted % 2 else None for wanted in answer]


def uneven(completion_ids, trainer_state, answer, **_):
    assert trainer_state.max_steps > 0
    return [
        float(sum(ids) % 3) if n % 4 else None
        for ids, n in zip(completion_ids, answer, strict=True)
    ]


def too_few(completions, **_):
    return [1.0]


def not_a_number(completions, **_):
    return [float("nan")] * len(completions)


def raising(completions, **_):
    raise ZeroDivisionError("the reward broke")


def needs_a_column(completions, solution, **_):
    return [1.0] * len(solution)
