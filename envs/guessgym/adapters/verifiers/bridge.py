"""An environment that calls its model, as a Gymnasium env that waits to be stepped.

Its episodes are coroutines on a thread of their own, and each call of the model is one turn.
"""

import asyncio
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple, TypeVar

import gymnasium

from guessgym.data.splits import shuffled
from guessgym.errors import InputError
from guessgym.game import Case, Env, Game, digest
from guessgym.task import Example, Messages, text_of

T = TypeVar("T")
Ask = Callable[[list[dict[str, Any]]], Awaitable[str]]
Outcome = tuple[float, dict[str, Any]]  # the reward and the metrics

_MOST_HELD_OUT = 200


class Problem(NamedTuple):
    content: Any  # what tells it from the others
    answer: str
    run: Callable[[Ask], Coroutine[Any, Any, Outcome]]


def in_background(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class BridgedGame(Game):
    def __init__(self, train: Sequence[Problem], held_out: Sequence[Problem]) -> None:
        """With no eval problems of its own, a fifth of train is held out."""
        super().__init__(lambda split: _BridgedEnv())
        if not held_out:
            train = shuffled(train, 0)
            cut = min(max(len(train) // 5, 1), _MOST_HELD_OUT)
            train, held_out = train[cut:], train[:cut]
        self._problems = {"train": train, "eval": held_out}

    def size(self, split: str) -> int:
        return len(self._problems[split])

    def example(self, split: str, position: int) -> Example:
        return Example(f"{split}-{position}", "", self._problems[split][position].answer)

    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]:
        return env.reset(options={"problem": self._problems[case.split][case.position]})

    def data_hash(self) -> str:
        return digest([[problem.content for problem in part] for part in self._problems.values()])


class _BridgedEnv(gymnasium.Env[str, str]):
    _episode: Future[Outcome] | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.close()
        calls = self._calls = queue.SimpleQueue[tuple[Any, Future[str]] | None]()

        async def ask(messages: list[dict[str, Any]]) -> str:
            calls.put((messages, reply := Future[str]()))
            return await asyncio.wrap_future(reply)

        self._episode = in_background(options["problem"].run(ask))
        self._episode.add_done_callback(lambda _: calls.put(None))
        observation, _, ended, _, info = self._next(self._episode)
        if ended:
            raise InputError("The episode ended before the model was asked anything.")
        return observation, info

    def step(self, action: str) -> Any:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        self._reply.set_result(action)
        return self._next(self._episode)

    def close(self) -> None:
        if self._episode is not None:
            self._episode.cancel()

    def _next(self, episode: Future[Outcome]) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (call := self._calls.get()) is None:
            reward, metrics = episode.result()
            # Above 0 would count a reward for the format alone.
            return "", reward, True, False, {"metrics": metrics, "is_success": reward >= 1}
        self._reply: Future[str] = call[1]
        chat: Messages = [{"role": m["role"], "content": _only_text(m["content"])} for m in call[0]]
        return chat[-1]["content"], 0.0, False, False, {"messages": chat}


def _only_text(content: Any) -> str:
    if isinstance(content, list) and any(part["type"] != "text" for part in content):
        raise InputError("A verifiers environment can only show text here.")
    return text_of(content or "")
