"""What is asked of any chat model, local or remote, and how many calls are run side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple, Protocol, TypeVar

from guessgym.calls import Message
from guessgym.errors import InputError

Item = TypeVar("Item")

_SECONDS_TO_FINISH = 10


class CallError(Exception):
    """One call failed, and others may succeed.

    `retry` says whether the same call may succeed later, and `wait` is the number of seconds that
    the service asked for.
    """

    def __init__(self, message: str, retry: bool = True, wait: float | None = None) -> None:
        super().__init__(message)
        self.retry = retry
        self.wait = wait


class ContextExceeded(CallError):
    """The messages, with room for the reply, do not fit in the model's context."""


class ServiceError(InputError):
    """No call can succeed until the user acts, as with a bad key, no credit or the wrong model."""


class Completion(NamedTuple):
    """A model's reply to one call."""

    content: str
    reasoning: str = ""
    cut_off: bool = False
    refused: bool = False  # by the model or a content filter; there is then no content
    calling: Message | None = None  # the message's other fields, if it has tool calls


class Chat(Protocol):
    """A model that replies to messages, and takes up to `concurrency` calls at a time."""

    model: str
    concurrency: int

    async def complete(
        self, messages: list[Message], max_tokens: int | None, temperature: float | None
    ) -> Completion:
        """Return the model's reply. An option that is None is left to the model."""

    async def close(self) -> None:
        """Free the connections or the weights."""


def run_concurrently(
    chat: Chat, items: Iterable[Item], work: Callable[[Item], Awaitable[None]]
) -> None:
    """Do `work` on each item, as many at a time as `chat` takes, and then close `chat`.

    Once `work` has raised an error, no new item starts. Calls under way get a moment to finish,
    since they may have been paid for.
    """
    asyncio.run(_run_workers(chat, items, work))


async def _run_workers(
    chat: Chat, items: Iterable[Item], work: Callable[[Item], Awaitable[None]]
) -> None:
    queue = iter(items)
    stopped = asyncio.Event()

    async def worker() -> None:
        for item in queue:
            await work(item)
            if stopped.is_set():
                return

    workers = [asyncio.create_task(worker()) for _ in range(chat.concurrency)]
    try:
        done, pending = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        stopped.set()
        if pending:
            await asyncio.wait(pending, timeout=_SECONDS_TO_FINISH)
        for task in done:
            task.result()  # raises the worker's error
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
        await chat.close()
