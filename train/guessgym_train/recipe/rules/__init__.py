"""A rule turns groups of episodes into samples. Each is a module here, with a function `samples`.

It runs in every process on the whole batch, and must give the same result in each.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from random import Random
from typing import Any, NamedTuple, Protocol, cast

from guessgym_train.engine.base import Pair, Sample, Tokens

ENDED = 0  # the state after a game's end


class Move(NamedTuple):
    """A turn of a game with legal replies. A state stands for all that the policy was shown."""

    state: int
    legal: tuple[str, ...]
    move: str
    reward: float
    following: int


class Trajectory(NamedTuple):
    """An episode, as a rule sees it."""

    turns: tuple[Pair, ...]  # each prompt, and the very ids of its reply
    reward: float = 0.0
    success: float = 1.0  # from 0 to 1
    case: Any = None
    moves: tuple[Move, ...] = ()  # one for each turn

    def weighted(self, weight: float) -> list[Sample]:
        return [Sample(prompt, reply, weight) for prompt, reply in self.turns]


@dataclass(frozen=True)
class RuleSettings:
    objective: str
    scale_rewards: str
    negative_advantages: bool
    multi_objective_aggregation: str
    annealing: float


class Step(Protocol):
    """What a rule may ask beside the episodes."""

    settings: RuleSettings
    progress: float  # the share of the stage that is done
    memory: dict[Any, Any]  # of plain values; it is kept from step to step, and in checkpoints

    def logprobs(self, episodes: Sequence[Trajectory]) -> list[float]:
        """Of some of the batch, under the present policy."""

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        """The same for any replies."""

    def reply(self, text: str) -> Tokens: ...

    def draw(self, rng: Random) -> Any:
        """Any train case."""

    def replay(
        self,
        starts: Sequence[tuple[Any, Sequence[str]]],
        choose: Callable[[int, Sequence[str]], str],
    ) -> list[tuple[Move, ...]]:
        """Plays each case from its first moves on, by `choose(state, legal)` and with no model."""


Group = Sequence[Trajectory]  # episodes that began alike


class Rule(Protocol):
    """It may also have `RANDOM_MOVES`, the share of legal moves to make at random."""

    def samples(self, groups: Sequence[Group], step: Step) -> list[list[Sample]]:
        """A list for each episode in turn."""


def objectives() -> list[str]:
    """Imitation needs episodes that are known to be good, so it is no choice for GRPO."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "imitation"]


def find_rule(name: str) -> Rule:
    return cast(Rule, import_module(f"{__name__}.{name}"))
