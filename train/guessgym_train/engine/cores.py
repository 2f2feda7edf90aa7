"""Leaving other programs the cores that they keep busy.

The threads of one operation wait for the slowest. If that one shares its core, the rest spin, and
all of them together are slower than fewer would be.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from guessgym_train.engine.base import Engine, patched

_SECONDS_WATCHED = 2.0  # This is long enough to overlook a short burst.


@contextmanager
def sharing_cores(engine: Engine) -> Iterator[None]:
    """Fit torch's threads to the free cores before each pass, up to their present number."""
    most_threads = torch.get_num_threads()
    try:
        with patched(engine, before_pass=_LoadWatcher(most_threads).adjust_threads):
            yield
    finally:
        torch.set_num_threads(most_threads)


class _LoadWatcher:
    """Measures how many of this process's cores other programs have lately kept busy."""

    def __init__(self, most_threads: int) -> None:
        self._most_threads = most_threads
        self._since = time.monotonic()
        self._used_before = _seconds_used_by_others()

    def adjust_threads(self) -> None:
        now = time.monotonic()
        if now - self._since < _SECONDS_WATCHED:
            return
        used = _seconds_used_by_others()
        busy_cores = (used - self._used_before) / (now - self._since)
        self._since = now
        self._used_before = used
        free_cores = round(len(_own_cores()) - busy_cores)
        threads = min(max(free_cores, 1), self._most_threads)
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)


def _own_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _seconds_used_by_others() -> float:
    """Return the time that other processes have spent on this one's cores, plus a constant."""
    own_cores = _own_cores()
    busy = 0.0
    for core, times in enumerate(psutil.cpu_times(percpu=True)):
        if core in own_cores:
            busy += times.user + times.system + getattr(times, "nice", 0)
    return busy - time.process_time()
