"""The errors and warnings with which bad input is reported."""

import difflib
import warnings
from collections.abc import Iterable

ENV_FAILED = "The environment failed"  # how the note on an env's own error begins
_MOST_NAMES_LISTED = 20


class InputError(ValueError):
    """A file, argument or setting that the user can mend. Commands print it without a traceback."""


class DataWarning(UserWarning):
    """Data was skipped, cut or read in a way that the user should know about."""


def raised_by_env(error: BaseException) -> bool:
    """Tell whether the error came from the code of an environment, and not from ours."""
    return any(note.startswith(ENV_FAILED) for note in getattr(error, "__notes__", ()))


def warn(message: str) -> None:
    """Issue a `DataWarning`."""
    warnings.warn(message, DataWarning, stacklevel=2)


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a misspelt name, which suggests the nearest known one."""
    names = sorted(known)
    message = f"Unknown {kind} {name!r}."
    nearest = difflib.get_close_matches(name, names, n=1, cutoff=0.5)
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if len(names) <= _MOST_NAMES_LISTED:
        message += f" Known: {', '.join(names)}."
    return InputError(message)


def first_few(items: Iterable[object], count: int = 5) -> str:
    """List the first `count` items for a message, as in "a, b and 7 more"."""
    names = [str(item) for item in items]
    listed = ", ".join(names[:count])
    if len(names) > count:
        return f"{listed} and {len(names) - count} more"
    return listed
