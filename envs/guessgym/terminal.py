"""Terminal output in which users' text stays text."""

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guessgym.errors import DataWarning, InputError, raised_by_env

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")  # torch's words
_EXTRAS = {
    "train": "accelerate peft psutil torch transformers trl wandb wandb_workspaces yaml".split(),  # noqa: SIM905
    "verifiers": ["verifiers"],
    "reasoning-gym": ["reasoning_gym"],
    "demo": ["gradio"],
}
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: object) -> str:
    return _CONTROL.sub("\ufffd", str(text))


def say(text: object) -> None:
    out.print(printable(text), soft_wrap=True)


def note(text: object) -> None:
    err.print(printable(text), soft_wrap=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say(title)
    (out if out.is_terminal else Console(width=160)).print(table)


class ProgressBar(progress.Progress):
    _logged = 0.0

    def log_now_and_then(self, bar: progress.TaskID) -> None:
        """A log file shows no bar until the end, so it gets a line at times."""
        task = self._tasks[bar]
        if not (err.is_terminal or self.disable) and (task.elapsed or 0) > self._logged + 20:
            self._logged = task.elapsed or 0
            note(f"{task.description}: {task.completed:.0f}/{task.total:.0f}")


def progress_bar(disable: bool = False) -> ProgressBar:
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
    """Run a command, turning bad input into one message and an exit status."""
    show_other = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, DataWarning):
            note(f"warning: {message}")
        else:
            show_other(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a terminal may lack Czech letters
            stream.reconfigure(errors="backslashreplace")
    try:
        return command() or 0
    except (InputError, OSError) as error:
        if raised_by_env(error) and not isinstance(error, InputError):
            raise
        note(" ".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        return 2
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not _NO_MEMORY.search(str(error)):
            raise
        note(
            "error: out of memory. In training, lower --tree_token_budget, --prefix_cache_mb or "
            "--prompts_per_step, or pass --activation_checkpointing. Else use a smaller model."
        )
        return 2
    except KeyboardInterrupt as stop:
        note(" ".join([str(stop) or "Interrupted.", *getattr(stop, "__notes__", ())]))
        return 130
    except ModuleNotFoundError as error:
        extra = next((extra for extra, names in _EXTRAS.items() if error.name in names), None)
        if not extra:
            raise
        note(f"error: this needs {error.name}. Install guessgym with its [{extra}] extra.")
        return 2
    finally:
        warnings.showwarning = show_other
        sys.stdout.flush()
