"""The types that every part shares: a case, a reply, a turn, an episode and a player.

A case says how an episode begins. An episode is then a list of turns, and in each turn a player
sees a chat and gives a reply, for which the environment pays a reward.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import gymnasium

from guessgym.task import Example, Messages

Env = gymnasium.Env[Any, str]
Info = Mapping[str, Any]  # as `reset` and `step` return it
ToolSchema = dict[str, Any]  # in OpenAI's form
Tokens = tuple[int, ...]


class Case(NamedTuple):
    """A case says how an episode begins. A group is one case that is played several times."""

    split: str
    position: int
    repeat: int = 0
    text: str | None = None  # Training may vary the example's own text.


class Reply(NamedTuple):
    """A reply is what a player says in one turn."""

    text: str
    cut_off: bool = False  # It reached the limit on tokens.
    refused: bool = False
    sampled: tuple[Tokens, Tokens] | None = None  # A local model gives its prompt's and own ids.
    message: dict[str, Any] | None = None  # It has the tool calls, and lacks the reasoning.

    def as_message(self) -> dict[str, Any]:
        """Return the reply as an assistant's message in OpenAI's form."""
        return self.message or {"role": "assistant", "content": self.text}


class Turn(NamedTuple):
    """A turn is all that the player saw, its reply, and the reward for that reply."""

    messages: Messages
    reply: Reply
    reward: float
    legal: tuple[str, ...] = ()  # The replies that the env allowed, if it listed any.


@dataclass(eq=False, slots=True)
class Episode:
    """An episode is one play of a case. The loop in `play` fills it in, turn by turn."""

    row: int  # Its place in the batch.
    case: Case
    example: Example
    env: Env
    level: str = "all"
    turns: list[Turn] = field(default_factory=list)

    # What the player is given next.
    messages: Messages = field(default_factory=list)
    tools: Sequence[ToolSchema] = ()
    legal: tuple[str, ...] = ()

    # What the env gave last.
    last_observation: object = ""
    info: dict[str, Any] = field(default_factory=dict)
    env_chat: Messages | None = None

    # How it ended.
    ended: bool = False
    terminated: bool = False  # The game's own rules ended it, and not a limit on time.
    illegal: bool = False  # A reply that was not listed ended it.
    truncated: bool = False  # We ended it, at the limit on turns or of the model's context.
    unscored: bool = False  # No reward applies to it, so it is left out.

    @property
    def reward(self) -> float:
        """Return the sum of the turns' rewards."""
        return math.fsum(turn.reward for turn in self.turns)


# A player is given the waiting episodes, and a function with which it answers them in any order.
# The answer None says that it can take no more of an episode, and LATER that it wants to be asked
# again. An episode that it leaves unanswered is given up.
Answer = Callable[[Episode, Reply | None], None]
Player = Callable[[Sequence[Episode], Answer], None]
LATER = Reply("")


class TrainerState(Protocol):
    """This much of transformers' `TrainerState` is promised to a user's reward functions."""

    global_step: int
    max_steps: int
