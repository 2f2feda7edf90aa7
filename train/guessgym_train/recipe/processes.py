"""Work that several processes share, and leaving this one as it was."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar
from unittest.mock import patch

import numpy as np
import torch
from accelerate.utils import gather_object

from guessgym.errors import InputError

T = TypeVar("T")


def together(work: Callable[[], T]) -> T:
    """If `work` fails in one process it fails in all, since the others would wait for ever."""
    try:
        result = work()
    except Exception as error:
        gather_object([(repr(error), getattr(error, "__notes__", []))])
        raise
    for cause, notes in filter(None, gather_object([None])):
        failure = InputError(f"Another process failed: {cause}.")
        failure.__notes__ = notes
        raise failure
    return result


@contextmanager
def leaving_no_trace() -> Iterator[None]:
    """Libraries set environment variables, and a trainer seeds every generator."""
    with patch.dict(os.environ), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
