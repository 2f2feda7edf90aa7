"""An env on a thread of its own, where it is also made, as its connections may demand."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import gymnasium

from guessgym.types import Env


class OnItsOwnThread(gymnasium.Wrapper[Any, str, Any, str]):
    """`step` returns a future, so that the steps of many wait side by side."""

    def __init__(self, make: Callable[[], Env]) -> None:
        self._thread = ThreadPoolExecutor(1)
        super().__init__(self._thread.submit(make).result())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._thread.submit(self.env.reset, seed=seed, options=options).result()

    def step(self, action: str) -> Future[Any]:  # type: ignore[override]
        return self._thread.submit(self.env.step, action)

    def close(self) -> None:
        self._thread.submit(self.env.close).result()
        self._thread.shutdown()
