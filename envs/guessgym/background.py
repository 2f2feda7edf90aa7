"""Users' code that runs beside the caller: coroutines on one event loop, functions on threads.

Every thread here is a daemon, so code that never returns cannot keep the process from ending.
"""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import cache, partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

_STARTING_LOOP = threading.Lock()


def in_background(work: Awaitable[T], context: Context | None = None) -> Future[T]:
    """Start awaiting `work` on the shared event loop, in `context` or a copy of the caller's."""

    async def wait() -> T:
        return await work

    async def wait_in_context() -> T:
        return await asyncio.create_task(wait(), context=context)

    with _STARTING_LOOP:
        loop = _shared_loop()
    return asyncio.run_coroutine_threadsafe(wait_in_context(), loop)


def on_own_thread(work: Callable[[], T]) -> Future[T]:
    """Start `work` on a new thread."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def is_async(function: object) -> bool:
    """Return whether this is an `async def` function, or an object whose `__call__` is one."""
    if inspect.iscoroutinefunction(function):
        return True
    return inspect.iscoroutinefunction(type(function).__call__)


class _DaemonExecutor(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. Python would wait at exit for the threads of the usual pool."""

    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        return on_own_thread(partial(function, *args, **kwargs))


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    threading.Thread(target=_keep_running, args=[loop], daemon=True).start()
    return loop


def _keep_running(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that raises one of these stops the loop, before whoever waits for it is told.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
