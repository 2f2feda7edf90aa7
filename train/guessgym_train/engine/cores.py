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

_SECONDS_WATCHED = 2.0  # long enough to overlook a short burst


@contextmanager
def sharing_cores(engine: Engine) -> Iterator[None]:
    """Fits torch's threads to the free cores before each pass, up to their number now."""
    most, (began, used) = torch.get_num_threads(), (time.monotonic(), _seconds_used_by_others())

    def adjust() -> None:
        nonlocal began, used
        if (seconds := time.monotonic() - began) >= _SECONDS_WATCHED:
            before, began, used = used, began + seconds, _seconds_used_by_others()
            free = round(len(_own_cores()) - (used - before) / seconds)
            if (threads := min(max(free, 1), most)) != torch.get_num_threads():
                torch.set_num_threads(threads)

    try:
        with patched(engine, before_pass=adjust):
            yield
    finally:
        torch.set_num_threads(most)


def _own_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _seconds_used_by_others() -> float:
    own, cores = _own_cores(), enumerate(psutil.cpu_times(percpu=True))
    busy = sum(c.user + c.system + getattr(c, "nice", 0) for number, c in cores if number in own)
    return float(busy - time.process_time())
