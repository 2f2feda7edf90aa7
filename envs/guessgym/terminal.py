"""What commands print. Users' text stays text, and bad input becomes one message."""

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guessgym.errors import DataWarning, InputError, raised_by_env

_BAD_INPUT_STATUS = 2
_INTERRUPTED_STATUS = 130
_WIDTH_IN_A_LOG = 160
_SECONDS_BETWEEN_LOG_LINES = 20
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")  # torch's words
_NO_MEMORY_ADVICE = (
    "out of memory. In training, lower --tree_token_budget, --prefix_cache_mb or "
    "--prompts_per_step, or pass --activation_checkpointing. Else use a smaller model."
)
# The extra of our package that installs each optional module.
_EXTRAS = {
    "accelerate": "train",
    "llguidance": "train",
    "peft": "train",
    "psutil": "train",
    "torch": "train",
    "transformers": "train",
    "trl": "train",
    "wandb": "train",
    "wandb_workspaces": "train",
    "yaml": "train",
    "verifiers": "verifiers",
    "reasoning_gym": "reasoning-gym",
    "gradio": "demo",
    "mcp": "mcp",
}

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: object) -> str:
    """Replace the characters that a terminal would obey, or could not show."""
    return _CONTROL.sub("\ufffd", str(text))


def say(text: object) -> None:
    """Print a result, on standard output."""
    out.print(printable(text), soft_wrap=True)


def note(text: object) -> None:
    """Print progress, a warning or an error, on standard error."""
    err.print(printable(text), soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a title and a table, on standard output."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(title)
    console = out if out.is_terminal else Console(width=_WIDTH_IN_A_LOG)
    console.print(table)


class ProgressBar(progress.Progress):
    """Rich's progress bars, which can also show their progress in a log file."""

    _last_logged_at = 0.0  # in seconds since the bar began

    def log_now_and_then(self, bar: progress.TaskID) -> None:
        """Print a line at times if the output is a log, which shows no bar until the end."""
        if err.is_terminal or self.disable:
            return
        task = self._tasks[bar]
        elapsed = task.elapsed or 0
        if elapsed > self._last_logged_at + _SECONDS_BETWEEN_LOG_LINES:
            self._last_logged_at = elapsed
            note(f"{task.description}: {task.completed:.0f}/{task.total:.0f}")


def progress_bar(disable: bool = False) -> ProgressBar:
    """Return a display of progress on standard error, to be used in a `with` statement."""
    return ProgressBar(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=err,
        refresh_per_second=2,
        speed_estimate_period=120,
        redirect_stdout=False,
        disable=disable,
    )


def run_command(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status. What the user can mend gets no traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal may lack Czech letters
            stream.reconfigure(errors="backslashreplace")
    try:
        with _data_warnings_as_notes():
            return command() or 0
    except KeyboardInterrupt as stop:
        note(_with_notes(str(stop) or "Interrupted.", stop))
        return _INTERRUPTED_STATUS
    except Exception as error:
        message = _message_for_user(error)
        if message is None:
            raise
        note(f"error: {message}")
        return _BAD_INPUT_STATUS
    finally:
        sys.stdout.flush()


def _message_for_user(error: Exception) -> str | None:
    """Return what to tell the user, or None if the error is a bug whose traceback they need."""
    if isinstance(error, InputError):
        return _with_notes(str(error), error)
    if isinstance(error, OSError) and not raised_by_env(error):
        return _with_notes(str(error), error)
    if isinstance(error, MemoryError):
        return _NO_MEMORY_ADVICE
    if isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)):
        return _NO_MEMORY_ADVICE
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f"this needs {error.name}. Install guessgym with its [{_EXTRAS[error.name]}] extra."
    return None


def _with_notes(message: str, error: BaseException) -> str:
    return " ".join([message, *getattr(error, "__notes__", ())])


@contextmanager
def _data_warnings_as_notes() -> Iterator[None]:
    """Print each `DataWarning` as one line, without the place in our code that issued it."""
    show_other = warnings.showwarning

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if issubclass(category, DataWarning):
            note(f"warning: {message}")
        else:
            show_other(message, category, filename, lineno, file, line)

    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = show_other
