"""The `Step` that a rule is given in a run. This module is no rule."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from random import Random
from typing import Any

from accelerate.utils import gather_object

from guessgym.game import Game
from guessgym.types import Case
from guessgym_train.engine.base import Pair, Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.rules import ChooseMove, Move, Start, Trajectory
from guessgym_train.recipe.rules.replays import replay
from guessgym_train.settings.settings import Settings


@dataclass
class StepContext:
    """`Step` says what each of its methods does."""

    settings: Settings
    progress: float
    memory: dict[str, Any]
    policy: Policy
    game: Game
    positions: Sequence[int]  # The rows of train that are practised.
    own_episodes: Sequence[Trajectory]  # This process played them, and has their prefixes cached.
    gathered_weights: Callable[[], AbstractContextManager[None]]

    def logprobs(self, episodes: Sequence[Trajectory]) -> list[float]:
        own = {episode.turns for episode in self.own_episodes}
        pairs = [pair for episode in episodes if episode.turns in own for pair in episode.turns]
        scored_here = list(zip(pairs, self.score(pairs), strict=True))
        by_turn = dict(gather_object(scored_here))
        return [sum(by_turn[pair] for pair in episode.turns) for episode in episodes]

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        with self.gathered_weights():  # Every process must enter this, also one with no pairs.
            return self.policy.engine.logprobs(pairs) if pairs else []

    def reply(self, text: str) -> Tokens:
        return self.policy.codec.reply(text)

    def draw(self, rng: Random) -> Case:
        return Case("train", rng.choice(self.positions))

    def replay(self, starts: Sequence[Start], choose: ChooseMove) -> list[tuple[Move, ...]]:
        return replay(self.game, starts, choose)
