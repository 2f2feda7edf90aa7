"""A rule turns groups of episodes into samples. Each is a module here, with a function `samples`.

It runs in every process on the whole batch, and must give the same result in each.
"""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from guessgym_train.engine.base import Pair, Sample


class Trajectory(NamedTuple):
    """An episode, as a rule sees it."""

    turns: tuple[Pair, ...]  # each prompt, and the very ids of its reply
    reward: float = 0.0
    success: float = 1.0  # from 0 to 1

    def weighted(self, weight: float) -> list[Sample]:
        return [Sample(prompt, reply, weight) for prompt, reply in self.turns]


@dataclass(frozen=True)
class RuleSettings:
    objective: str
    scale_rewards: str
    negative_advantages: bool
    multi_objective_aggregation: str
    annealing: float


class Step(NamedTuple):
    """What a rule may ask beside the episodes."""

    settings: RuleSettings
    progress: float  # the share of the stage that is done
    logprobs: Callable[[Sequence[Trajectory]], list[float]]  # under the present policy


Group = Sequence[Trajectory]  # episodes that began alike
Rule = Callable[[Sequence[Group], Step], list[list[Sample]]]  # a list for each episode in turn


def objectives() -> list[str]:
    """Imitation needs episodes that are known to be good, so it is no choice for GRPO."""
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name != "imitation"]


def find_rule(name: str) -> Rule:
    rule: Rule = import_module(f"{__name__}.{name}").samples
    return rule
