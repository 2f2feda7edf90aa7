"""A game is whatever can be played: a supply of Gymnasium envs, and the cases to reset them to."""

import hashlib
import json
import math
import os
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium

from guessgym.calls import read_chat
from guessgym.task import SPLITS, Example, Messages, Task

if TYPE_CHECKING:
    from guessgym.episode import Episode, Reply

Env = gymnasium.Env[Any, str]
MAX_TURNS = 16
REPLY_TOKENS = 128  # of a local model, where no run says how many
HISTORIES = ("all", "last")


class Case(NamedTuple):
    """How an episode begins. A group is one case played several times."""

    split: str
    position: int
    repeat: int = 0
    text: str | None = None  # in place of the example's own


class Game(ABC):
    """Beside episodes it may offer labels, a closed set of replies, and settings that suit it."""

    task: Task[Any] | None = None
    task_class: str | None = None
    wrapped = False  # by a user's Gymnasium wrappers
    success_metric = "success"
    format_metric: str | None = None
    max_turns = MAX_TURNS
    history: str | None = None  # "all" or "last"; by default the latter if it lists legal replies
    ignores_legal_replies = False  # as runs did that were made before there were any
    one_turn = False
    has_examples = False  # with a text or a photo, from which the prompt is made
    shows_photos = False
    labelled = False  # some examples have an answer, and with it a `gold_reply`
    candidates: Sequence[str] = ()  # the labels, if they are a fixed set
    answer_replies: Sequence[str] = ()  # a closed set of last replies for training to explore
    moves: Sequence[str] = ()  # the replies that lead up to those
    fixed_openings: Mapping[str, Sequence[str]] = {}  # sequences of moves, by name
    answer_opening = ""  # how a last reply begins
    tools: Sequence[dict[str, Any]] = ()  # the schemas of those that every episode has
    hides_reasoning = True  # that an API sends in a field of its own
    judges_batches = False  # then rewards come from `judge`, once a batch has ended
    trainer_state: Any = None  # while it is trained on
    learns_from_labels = False  # then it gets the training defaults of labelled tasks
    training_settings: Mapping[str, Any] = {}
    # How it was named, which `open_game` fills in.
    name = ""
    foreign = False  # someone else's, whose prompts the user cannot shorten
    arguments: Mapping[str, Any] = {}
    default_arguments: Mapping[str, Any] = {}
    eval_arguments: Mapping[str, Any] = {}
    source: Path | None = None  # the file that defines it
    files: Sequence[Path] = ()  # others, whose changes a run should notice

    def __init__(self, make: Callable[[str], Env]) -> None:
        """`make` gives a new env for a split."""
        self._make = make
        self._idle: dict[str, list[Env]] = {split: [] for split in SPLITS}

    @abstractmethod
    def size(self, split: str) -> int: ...

    @abstractmethod
    def example(self, split: str, position: int) -> Example: ...

    @abstractmethod
    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]: ...

    @abstractmethod
    def data_hash(self) -> str:
        """Equal for two games only if both splits are the same."""

    def step(self, env: Env, reply: "Reply") -> Any:
        return env.step(reply.as_message()["content"] if self.hides_reasoning else reply.text)

    def judge(self, episodes: Sequence["Episode"]) -> None:  # noqa: B027
        """Sets their last reward and their `info`."""

    def tools_in(self, info: Mapping[str, Any]) -> Sequence[dict[str, Any]]:
        return self.tools

    def resolved_arguments(self) -> dict[str, Any]:
        """With the defaults, where they are known."""
        return {**self.default_arguments, **self.arguments}

    def gold_reply(self, example: Example) -> str:
        return example.answer

    def prompt_for(self, text: str) -> Messages | None:
        """The chat for a text that is not among the examples."""
        return None

    def leave_labels_out(self) -> None:  # noqa: B027
        """Of the prompt, if it can."""

    def held_out(self, limit: int) -> list[Case]:
        """The first `limit` eval cases, or the usual number for a negative limit."""
        count = self.size("eval")
        return [Case("eval", n) for n in range(count if limit < 0 else min(limit, count))]

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        """Well-formed replies to the env as it stands, chosen without the solution."""
        return ()

    def typed(self, text: str) -> "str | Reply":
        """The reply that a person means by `text`."""
        return text

    def messages(self, env: Env, observation: Any, info: Mapping[str, Any]) -> Messages | None:
        """The whole chat, where `info` gives it in place of adding the observation."""
        chat = info.get("messages")
        whole = isinstance(chat, list) and all(isinstance(m, dict) and "role" in m for m in chat)
        if chat and whole and any(m.get("tool_calls") or m.get("content") is None for m in chat):
            return read_chat(chat, 'info["messages"]')
        return list(map(dict, chat)) if chat and whole else None

    def metrics(self, info: Mapping[str, Any], reward: float, turns: int) -> dict[str, float]:
        """An episode's metrics, from its last step."""
        success = float(bool(info.get("is_success", reward > 0)))
        return {**numbers(info.get("metrics")), "success": success, "turns": float(turns)}

    def source_hash(self) -> str | None:
        return file_hash(self.source) if self.source else None

    def close(self) -> None:  # noqa: B027
        """The envs that it has made. It makes new ones if it is played again."""

    @contextmanager
    def envs(self, cases: Sequence[Case]) -> Iterator[list[Env]]:
        """An env for each case. They are used again, since making one may be slow."""
        splits = [case.split for case in cases]
        envs = [self._idle[s].pop() if self._idle[s] else self._make(s) for s in splits]
        try:
            yield envs
        finally:
            for split, env in zip(splits, envs, strict=True):
                self._idle[split].append(env)


def numbers(metrics: Any) -> dict[str, float]:
    """Those of an env's metrics that are numbers."""
    return {
        str(name): float(value)
        for name, value in (metrics.items() if isinstance(metrics, Mapping) else ())
        if hasattr(value, "__float__") and not isinstance(value, str)
        if getattr(value, "ndim", 0) == 0 and name != "reward" and math.isfinite(value)
    }


def file_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Those that name a file or a folder, each as a path that holds from any working folder."""
    texts = {name: value for name, value in arguments.items() if isinstance(value, str)}
    return {
        name: os.path.abspath(path)
        for name, text in texts.items()
        if os.path.exists(path := os.path.expanduser(text))
        if re.search("path|dir|file|folder|root", name) or Path(path).suffix
    }


def file_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
