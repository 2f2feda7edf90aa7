"""An environment that calls its model, as a Gymnasium env that waits to be stepped.

Its episodes are coroutines on a thread of their own, and each call of the model is one turn.
"""

import asyncio
import queue
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import gymnasium

from guessgym.background import in_background
from guessgym.calls import Message, read_chat
from guessgym.data.copies import fingerprint
from guessgym.data.splits import hold_out
from guessgym.errors import InputError
from guessgym.game import Game, Rows
from guessgym.hashes import digest
from guessgym.metrics import GRADED
from guessgym.pool import EnvPool
from guessgym.task import SPLITS, Example, Messages, fingerprints_of
from guessgym.types import Case, Env, Info, Reply, ToolSchema

Ask = Callable[[Messages, list[ToolSchema]], Awaitable[Message]]  # It calls the model.
Outcome = tuple[float, dict[str, Any]]  # An episode's reward and its metrics.
Step = tuple[str, float, bool, bool, dict[str, Any]]

_MAX_TURNS = 1000  # The env has a limit of its own, and ending it sooner would score 0.
_MOST_HELD_OUT = 200
_NUMBERING = ("idx", "id", "example_id", "name")


class Problem(NamedTuple):
    """One row of a verifiers environment."""

    content: Any  # It goes into the data's hash.
    fields: Mapping[str, Any]  # What it asks, and its number.
    answer: str
    run: Callable[[Ask], Coroutine[Any, Any, Outcome]]  # It plays an episode.

    @property
    def asked(self) -> dict[str, Any]:
        """Return the fields without the row's number, so that copies are equal."""
        return {name: value for name, value in self.fields.items() if name not in _NUMBERING}


def bridged_game(train: Sequence[Problem], held_out: Sequence[Problem]) -> "BridgedGame":
    """Return the game of these problems. With none for eval, a fifth of train is held out."""
    rows = Rows(_examples("train", train), _examples("eval", held_out), "hidden")
    if not held_out:
        rows = _split(rows.train)
    return BridgedGame(envs=EnvPool(lambda split: _BridgedEnv()), rows=rows, max_turns=_MAX_TURNS)


def _examples(split: str, problems: Sequence[Problem]) -> list[Example]:
    return [
        Example(
            f"{split}-{position}",
            "",
            problem.answer,
            data=problem,
            position=position,
            fingerprints=(fingerprint(repr(sorted(problem.asked.items()))),),
        )
        for position, problem in enumerate(problems)
    ]


def _split(examples: Sequence[Example]) -> Rows:
    distinct = {fingerprints_of(example) for example in examples}
    size = min(max(len(examples) // 5, 1), _MOST_HELD_OUT)
    if len(distinct) == 1:  # It is one game, whose episodes differ in other ways.
        train, held_out = hold_out(examples, size, 0, lambda example: [example.id])
    else:
        train, held_out = hold_out(examples, size, 0, fingerprints_of)
        # Copies of one problem are not independent.
        held_out = [replace(each, group=fingerprints_of(each)[0]) for each in held_out]
    return Rows(train, held_out, "hidden")


@dataclass(frozen=True, kw_only=True, eq=False)
class BridgedGame(Game):
    """Each example's data is a `Problem`."""

    rows: Rows

    def data_hash(self) -> str:
        contents = [[example.data.content for example in self.rows.of(split)] for split in SPLITS]
        return digest(contents)

    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        return env.reset(options={"problem": self.example(case.split, case.position).data})

    def step(self, env: Env, reply: Reply) -> object:
        return cast(_BridgedEnv, env).step(reply.as_message())

    def tools_in(self, info: Info) -> Sequence[ToolSchema]:
        tools: Sequence[ToolSchema] = info["tools"]
        return tools


class _Call(NamedTuple):
    """The environment asks the model, and waits for `reply`."""

    messages: Messages
    tools: list[ToolSchema]
    reply: Future[Message]


class _BridgedEnv(gymnasium.Env[str, Any]):
    """`reset` starts the coroutine, and each `step` answers its latest call of the model."""

    def __init__(self) -> None:
        self._episode: Future[Outcome] | None = None
        self._reply: Future[Message] = Future()
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()  # None is the end.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        self.close()
        calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._calls = calls

        async def ask(messages: Messages, tools: list[ToolSchema]) -> Message:
            call = _Call(messages, tools, Future())
            calls.put(call)
            return await asyncio.wrap_future(call.reply)

        self._reply = Future()
        self._episode = in_background(options["problem"].run(ask))
        self._episode.add_done_callback(lambda _: calls.put(None))
        observation, _, ended, _, info = self._wait(self._episode)
        if ended:
            raise InputError("The episode ended before the model was asked anything.")
        return observation, info

    def step(self, action: Message) -> Step:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("Call reset() first.")
        self._reply.set_result(action)
        return self._wait(self._episode)

    def close(self) -> None:
        if self._episode is not None:
            self._episode.cancel()
            self._reply.cancel()  # A server's handler may wait for it, outside the episode.

    def _wait(self, episode: Future[Outcome]) -> Step:
        """Wait until the environment calls the model again, or ends."""
        call = self._calls.get()
        if call is None:
            reward, metrics = episode.result()
            if reward not in (0, 1):
                metrics = {**metrics, GRADED: 1.0}
            # Above 0 would count a reward for the format alone as a success.
            return "", reward, True, False, {"metrics": metrics, "is_success": reward >= 1}

        for message in call.messages:
            parts = message.get("content")
            if isinstance(parts, list) and any(part["type"] != "text" for part in parts):
                raise InputError("A verifiers environment can only show text here.")
        self._reply = call.reply
        chat = read_chat(call.messages, "The environment's chat")
        return chat[-1]["content"], 0.0, False, False, {"messages": chat, "tools": call.tools}
