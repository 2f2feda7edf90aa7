"""A game is whatever can be played: a supply of Gymnasium envs, and the cases to reset them to.

A game is read-only once it is opened. `dataclasses.replace` gives a variant, which shares its envs.
What only some games offer, such as rows or labels, is an optional part.
"""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from guessgym.calls import read_chat
from guessgym.data.splits import shuffled
from guessgym.metrics import numbers, success_by_reward
from guessgym.origin import Origin
from guessgym.pool import EnvPool
from guessgym.task import Example, Messages, Task
from guessgym.types import Case, Env, Episode, Info, Reply, ToolSchema, TrainerState

MAX_TURNS = 16
REPLY_TOKENS = 128  # A local model's reply may be this long, where no run says otherwise.
HISTORIES = ("all", "last")


@dataclass(frozen=True)
class Rows:
    """The examples of a game that has a fixed list of them. Other games draw theirs from seeds."""

    train: Sequence[Example]
    eval: Sequence[Example]
    # A prompt is made from an example's text or photo, unless only playing the env shows it.
    content: Literal["text", "photo", "hidden"] = "text"

    def of(self, split: str) -> Sequence[Example]:
        """Return the examples of `split`."""
        return self.train if split == "train" else self.eval


@dataclass(frozen=True)
class Labels:
    """The right answers of a game in which at least some examples have one."""

    gold_reply: Callable[[Example], str]  # It returns the reply that gives an example's answer.


@dataclass(frozen=True)
class Choices:
    """The closed set of replies that training explores. It is empty where a game has none."""

    candidates: Sequence[str] = ()  # The answers, if they are a fixed set of labels.
    answers: Sequence[str] = ()  # The last replies of an episode, beginning with the candidates'.
    moves: Sequence[str] = ()  # The replies that lead up to a last one, such as asking for a hint.
    fixed_openings: Mapping[str, Sequence[str]] = field(default_factory=dict)  # Moves, by name.


@dataclass(frozen=True)
class ReplyForm:
    """What a reply that calls no tool must look like. It has one of the two."""

    schema: Mapping[str, Any] | None = None  # A JSON Schema.
    grammar: str | None = None  # In Lark's notation.


@dataclass(frozen=True)
class TrainingDefaults:
    """The training settings that suit a game."""

    for_labels: bool = False  # It gets the defaults of labelled tasks, and not plain GRPO.
    settings: Mapping[str, Any] = field(default_factory=dict)  # These win over those defaults.


# A judge scores a whole batch once it has ended. It sets each episode's last reward and its info.
Judge = Callable[[Sequence[Episode], TrainerState | None], None]


@dataclass(frozen=True, kw_only=True, eq=False)
class Game(ABC):
    """Each kind of environment has a subclass, which says how to reset it and how to read it."""

    envs: EnvPool
    origin: Origin = field(default_factory=Origin)

    # How an episode goes.
    max_turns: int = MAX_TURNS
    one_turn: bool = False  # Every episode is known to end at its first reply.
    history: str | None = None  # By default it is "last" if the env lists legal replies.
    tools: Sequence[ToolSchema] = ()  # Every episode has these.

    # How it is scored.
    success_metric: str = "success"
    format_metric: str | None = None

    # The optional parts.
    task: Task[Any] | None = None
    rows: Rows | None = None
    labels: Labels | None = None
    judge: Judge | None = None
    reply_form: ReplyForm | None = None
    choices: Choices = field(default_factory=Choices)
    training: TrainingDefaults = field(default_factory=TrainingDefaults)

    @property
    def name(self) -> str:
        """Return the name by which the game was opened."""
        return self.origin.name

    @property
    def has_examples(self) -> bool:
        """Return whether each prompt is made from an example's text or photo."""
        return self.rows is not None and self.rows.content != "hidden"

    @property
    def shows_photos(self) -> bool:
        """Return whether each prompt shows a photo."""
        return self.rows is not None and self.rows.content == "photo"

    @property
    def classes(self) -> Sequence[str]:
        """Return the labels, if the game is to choose the right one of a fixed set."""
        return self.choices.candidates if self.labels else ()

    def with_turns(self, max_turns: int | None, history: str | None) -> Self:
        """Return the game with another limit on turns or another history, where one is given."""
        return replace(self, max_turns=max_turns or self.max_turns, history=history or self.history)

    def with_rows(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        """Return the game with its rows split in another way."""
        assert self.rows, "Only a game with rows can have them split anew."
        return replace(self, rows=replace(self.rows, train=train, eval=held_out))

    # Cases

    def size(self, split: str) -> int:
        """Return how many cases `split` has."""
        assert self.rows, "A game without rows says how many cases it has."
        return len(self.rows.of(split))

    def example(self, split: str, position: int) -> Example:
        """Return the example at `position` in `split`."""
        assert self.rows, "A game without rows makes its own examples."
        return self.rows.of(split)[position]

    def held_out(self, limit: int) -> list[Case]:
        """Return at most `limit` eval cases, or all of them for a negative limit."""
        return self.sample("eval", limit)

    def sample(self, split: str, limit: int) -> list[Case]:
        """Return at most `limit` cases of `split`, or all of them for a negative limit."""
        return self.sample_among(split, range(self.size(split)), limit)

    def sample_among(self, split: str, positions: Sequence[int], limit: int) -> list[Case]:
        """Return a seeded sample of the cases at `positions`, in their order.

        The first rows would not do, since a file may be sorted. A smaller sample is part of every
        larger one, so an evaluation can be extended.
        """
        if 0 <= limit < len(positions):
            positions = sorted(shuffled(positions, seed=0)[:limit])
        return [Case(split, position) for position in positions]

    @abstractmethod
    def data_hash(self) -> str:
        """Return a hash that is equal for two games only if both splits are the same."""

    def prompt_for(self, text: str) -> Messages | None:
        """Return the chat for a text that is not among the examples, if the game can make one."""
        return None

    # Playing

    @abstractmethod
    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        """Reset `env` to `case`, and return the observation and the info."""

    def step(self, env: Env, reply: Reply) -> object:
        """Give `reply` to `env`, and return what its `step` returns."""
        return env.step(self.text_for_env(reply))

    def text_for_env(self, reply: Reply) -> str:
        """Return the reply without the reasoning that an API sends in a field of its own."""
        content: str = reply.as_message()["content"]
        return content

    def messages(self, env: Env, observation: object, info: Info) -> Messages | None:
        """Return the whole chat, if `info` gives it in place of adding the observation."""
        chat = info.get("messages")
        if not chat or not isinstance(chat, list):
            return None
        if not all(isinstance(message, dict) and "role" in message for message in chat):
            return None
        if any(message.get("tool_calls") or message.get("content") is None for message in chat):
            return read_chat(chat, 'info["messages"]')
        return [dict(message) for message in chat]

    def tools_in(self, info: Info) -> Sequence[ToolSchema]:
        """Return the tools of the episode that began with `info`."""
        return self.tools

    def metrics(self, info: Info, reward: float, turns: int) -> dict[str, float]:
        """Return an episode's metrics, from the info of its last step and its total reward."""
        metrics = numbers(info.get("metrics"))
        if "is_success" in info:
            metrics["success"] = float(bool(info["is_success"]))
        else:
            metrics |= success_by_reward(reward)
        metrics["turns"] = float(turns)
        return metrics

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        """Return well-formed replies to the env as it stands, chosen without the solution."""
        return ()

    def typed(self, text: str) -> str | Reply:
        """Return the reply that a person means by typing `text`."""
        return text

    def close(self) -> None:
        """Close this game's environments. It makes new ones if it is played again."""
        self.envs.close()
