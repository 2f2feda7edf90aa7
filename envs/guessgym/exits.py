"""A call of `sys.exit()` in a user's code is an error, or a command would seem to end well."""

from collections.abc import Iterator
from contextlib import contextmanager

from guessgym.errors import InputError


@contextmanager
def exit_as_error(subject: str) -> Iterator[None]:
    """Turn `sys.exit()` into an `InputError` that begins with `subject`, such as "The tool f"."""
    try:
        yield
    except SystemExit as stop:
        raise InputError(f"{subject} called sys.exit({stop.code!r}).") from None
