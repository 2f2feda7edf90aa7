"""An env on a thread of its own, so that the steps of many envs wait side by side."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

import gymnasium

from guessgym.types import Env

Result = TypeVar("Result")


class OnItsOwnThread(gymnasium.Wrapper[Any, str, Any, str]):
    """The env is also made and closed on its thread, as a database connection may demand."""

    def __init__(self, make: Callable[[], Env]) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._context = copy_context()  # The env sees the same context variables on any thread.
        super().__init__(self._begin(make).result())

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the env, and wait for the result."""
        return self._begin(partial(self.env.reset, seed=seed, options=options)).result()

    def step(self, action: str) -> Future[object]:  # type: ignore[override]
        """Begin a step, and return the future of its result."""
        return self._begin(partial(self.env.step, action))

    def close(self) -> None:
        """Close the env once its last step has ended, and end the thread."""
        with self._thread:
            self._begin(self.env.close).result()

    def _begin(self, call: Callable[[], Result]) -> Future[Result]:
        return self._thread.submit(self._context.run, call)
