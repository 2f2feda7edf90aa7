"""Work that several processes share, and leaving this process as it was."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import numpy as np
import torch
from accelerate.utils import broadcast_object_list, gather_object

from guessgym.errors import InputError
from guessgym_train.runs.folder import RunFolder

T = TypeVar("T")


def is_main_process() -> bool:
    """Return whether this is the one process that writes and logs. Launchers set RANK."""
    return int(os.environ.get("RANK", 0)) <= 0


def run_and_share_errors(work: Callable[[], T]) -> T:
    """Call `work`. If it fails in one process it fails in all, so that none waits for ever."""
    try:
        result = work()
    except Exception as error:
        gather_object([(repr(error), getattr(error, "__notes__", []))])
        raise

    failures = [failure for failure in gather_object([None]) if failure]
    if failures:
        cause, notes = failures[0]
        shared = InputError(f"Another process failed: {cause}.")
        shared.__notes__ = notes
        raise shared
    return result


def new_shared_folder(name: str) -> Path:
    """Make a new folder in runs/, and return its path in every process."""
    own = RunFolder.create(name).path if is_main_process() else None
    [path] = broadcast_object_list([own])
    return Path(path)


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Restore the environment variables that libraries set, and the generators that are seeded."""
    with patch.dict(os.environ), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
