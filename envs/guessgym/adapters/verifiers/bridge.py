"""An environment that calls its model, as a Gymnasium env that waits to be stepped.

Its episodes are coroutines on a thread of their own, and each call of the model is one turn.
"""

import asyncio
import queue
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from guessgym.background import in_background
from guessgym.calls import Message, read_chat
from guessgym.data.splits import grouped, shuffled
from guessgym.errors import InputError
from guessgym.game import Game, Rows
from guessgym.hashes import digest
from guessgym.pool import EnvPool
from guessgym.task import SPLITS, Example, Messages
from guessgym.types import Case, Env, Reply

Ask = Callable[[Messages, list[Any]], Awaitable[Message]]  # from a chat and its tools
Outcome = tuple[float, dict[str, Any]]  # the reward and the metrics

_MAX_TURNS = 1000  # The env has a limit of its own, and ending it sooner would score 0.
_MOST_HELD_OUT = 200
_NUMBERING = ("idx", "id", "example_id", "name")


class Problem(NamedTuple):
    content: Any  # for the data's hash
    fields: Mapping[str, Any]  # what it asks, beside its number
    answer: str
    run: Callable[[Ask], Coroutine[Any, Any, Outcome]]


def _asked(problem: Problem) -> str:
    return digest({name: value for name, value in problem.fields.items() if name not in _NUMBERING})


def bridged_game(train: Sequence[Problem], held_out: Sequence[Problem]) -> "BridgedGame":
    """With no eval problems of its own, a fifth of train is held out."""
    if not held_out:
        copies = shuffled(grouped(train, _asked), 0)
        if len(copies) == 1:  # one game, whose episodes differ in other ways
            copies = [[problem] for problem in shuffled(train, 0)]
        cut = min(max(len(copies) // 5, 1), _MOST_HELD_OUT)
        train = [problem for each in copies[cut:] for problem in each]
        held_out = [each[0] for each in copies[:cut]]
    return BridgedGame(
        envs=EnvPool(lambda split: _BridgedEnv()),
        rows=Rows(_examples("train", train), _examples("eval", held_out), "hidden"),
        max_turns=_MAX_TURNS,
    )


def _examples(split: str, problems: Sequence[Problem]) -> list[Example]:
    return [
        Example(f"{split}-{position}", "", problem.answer, data=problem)
        for position, problem in enumerate(problems)
    ]


@dataclass(frozen=True, kw_only=True, eq=False)
class BridgedGame(Game):
    """Each example's data is a `Problem`."""

    rows: Rows

    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]:
        return env.reset(options={"problem": self.example(case.split, case.position).data})

    def step(self, env: Env, reply: Reply) -> Any:
        return env.step(reply.as_message())  # type: ignore[arg-type]

    def tools_in(self, info: Mapping[str, Any]) -> Any:
        return info["tools"]

    def data_hash(self) -> str:
        return digest(
            [[example.data.content for example in self.rows.of(split)] for split in SPLITS]
        )


class _BridgedEnv(gymnasium.Env[str, Any]):
    _episode: Future[Outcome] | None = None
    _reply: Future[Message]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.close()
        calls = self._calls = queue.SimpleQueue[tuple[Any, Any, Future[Message]] | None]()

        async def ask(messages: Messages, tools: list[Any]) -> Message:
            calls.put((messages, tools, reply := Future[Message]()))
            return await asyncio.wrap_future(reply)

        self._episode, self._reply = in_background(options["problem"].run(ask)), Future()
        self._episode.add_done_callback(lambda _: calls.put(None))
        observation, _, ended, _, info = self._next(self._episode)
        if ended:
            raise InputError("The episode ended before the model was asked anything.")
        return observation, info

    def step(self, action: Message) -> Any:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        self._reply.set_result(action)
        return self._next(self._episode)

    def close(self) -> None:
        if self._episode is not None:
            self._episode.cancel()
            self._reply.cancel()  # a server's handler may wait for it, outside the episode

    def _next(self, episode: Future[Outcome]) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if (call := self._calls.get()) is None:
            reward, metrics = episode.result()
            # Above 0 would count a reward for the format alone.
            return "", reward, True, False, {"metrics": metrics, "is_success": reward >= 1}
        messages, tools, self._reply = call
        parts = (
            part for m in messages if isinstance(m.get("content"), list) for part in m["content"]
        )
        if any(part["type"] != "text" for part in parts):
            raise InputError("A verifiers environment can only show text here.")
        chat = read_chat(messages, "The environment's chat")
        return chat[-1]["content"], 0.0, False, False, {"messages": chat, "tools": tools}
