"""Terminal output in which users' text stays text."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guessgym.errors import DataWarning, InputError

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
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


def progress_bar(disable: bool = False) -> progress.Progress:
    return progress.Progress(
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
    try:
        return command() or 0
    except (
        InputError,
        PermissionError,
        IsADirectoryError,
        NotADirectoryError,
        FileExistsError,
    ) as error:
        note(f"error: {error}")
        return 2
    except KeyboardInterrupt:
        note("Interrupted.")
        return 130
    except ModuleNotFoundError as error:
        if error.name not in (
            "torch",
            "transformers",
            "trl",
            "peft",
            "accelerate",
            "wandb",
            "yaml",
            "wandb_workspaces",
        ):
            raise
        note(f"error: this needs {error.name}. Install guessgym with its [train] extra.")
        return 2
    finally:
        warnings.showwarning = show_other
        sys.stdout.flush()
