"""A rule turns groups of episodes into weighted samples.

Each rule is a module here that has a function `samples`, and `--objective` names it. It runs in
every process on the whole batch, and must give the same result in each.
"""

import pkgutil
from collections.abc import Callable, Sequence
from importlib import import_module
from random import Random
from typing import Any, NamedTuple, Protocol, cast

from guessgym.errors import unknown
from guessgym.types import Case
from guessgym_train.engine.base import Pair, Sample, Tokens
from guessgym_train.settings.settings import Settings

ENDED = 0  # The state that follows a game's end.


class Move(NamedTuple):
    """A turn of a game with legal replies. A state stands for all that the policy was shown."""

    state: int
    legal: tuple[str, ...]
    move: str
    reward: float
    following: int  # The next state.


class Trajectory(NamedTuple):
    """An episode as a rule sees it."""

    turns: tuple[Pair, ...]  # Each prompt, with the very ids of its reply.
    reward: float = 0.0
    success: float = 1.0  # From 0 to 1.
    case: Case = Case("train", 0)
    moves: tuple[Move, ...] = ()  # One for each turn, if the env lists legal replies.
    is_cut_off: bool = False  # One of its replies reached the limit on tokens.
    is_scored: bool = True  # If no reward applies to it, no rule is shown it.

    def weighted(self, weight: float) -> list[Sample]:
        """Return a sample for each turn, all with the same weight."""
        return [Sample(prompt, reply, weight) for prompt, reply in self.turns]


Group = Sequence[Trajectory]  # Episodes that began alike.
Start = tuple[Case, Sequence[str]]  # A case, and the first moves to make in it.
ChooseMove = Callable[[int, Sequence[str]], str]  # It is given a state and its legal moves.


class Step(Protocol):
    """What a rule may ask beside the episodes."""

    settings: Settings
    progress: float  # The share of GRPO's steps that are done.
    memory: dict[str, Any]  # Plain values that are kept from step to step, and in checkpoints.

    def logprobs(self, episodes: Sequence[Trajectory]) -> list[float]:
        """Return the log-probability of some of the batch's episodes, under the present policy."""

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        """Return the log-probability of any replies, each after its prompt."""

    def reply(self, text: str) -> Tokens:
        """Return the tokens of a reply."""

    def draw(self, rng: Random) -> Case:
        """Return any train case."""

    def replay(self, starts: Sequence[Start], choose: ChooseMove) -> list[tuple[Move, ...]]:
        """Play each start to its end by `choose`, without the model."""


class Rule(Protocol):
    """A rule's module. It may also have `RANDOM_MOVES`, the share of moves to make at random."""

    def samples(self, groups: Sequence[Group], step: Step) -> list[list[Sample]]:
        """Return a list of samples for each episode in turn."""


def find_rule(objective: str) -> Rule:
    """Return the rule that `--objective` names."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    modules = {name: import_module(f"{__name__}.{name}") for name in names}
    rules = {name: module for name, module in modules.items() if hasattr(module, "samples")}
    if objective not in rules:
        raise unknown("--objective", objective, rules)
    return cast(Rule, rules[objective])
