"""What the pages' event handlers share."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import gradio
from gradio.blocks import Block
from gradio.events import Dependency

from guessgym.errors import DataWarning

Updates = dict[Block, object]  # New values or properties for some of a handler's outputs.


def handle(
    events: Sequence[Callable[..., Dependency]],
    handler: Callable[..., Updates | Iterator[Updates]],
    inputs: Sequence[Block],
    outputs: Sequence[Block],
) -> None:
    """Call `handler` on each of the events.

    All handlers wait in one line, since they share a model, and so that a late result never
    replaces a newer one. Gradio's own progress display would cover the outputs, so it is off.
    """
    gradio.on(
        events,
        handler,
        inputs,
        outputs,
        concurrency_id="page",
        trigger_mode="always_last",
        show_progress="hidden",
    )


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Fill a list, once the block ends, with our warnings, which only a terminal would show."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if warning.category is DataWarning]
