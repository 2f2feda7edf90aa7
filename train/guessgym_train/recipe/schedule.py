"""Which train cases are practised, in what order and in what words."""

import random
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, TypeVar

from guessgym.data.splits import grouped, in_bulk, stratified_split
from guessgym.episode import openings
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.rollouts import Rollout
from guessgym.types import Case

T = TypeVar("T")

_CURRICULUM_MEMORY = 0.9  # of a level's spread, from one of its groups to the next
_SENTENCE_END = re.compile(r"(?<=[.!?]) +")
_LEAST_CHANCE = 0.1  # that a drawn case is kept, so that no level is lost from sight


@dataclass(frozen=True)
class ScheduleSettings:
    seed: int
    balance_batches: bool = False
    shuffle_dataset: bool = True
    curriculum: bool = False
    word_dropout: float = 0.0
    distractors: float = 0.0
    undistracted: int = 0  # the first cases, since the task itself must be learned first


@in_bulk()
def hold_back(
    game: Game, positions: list[int], rows: int, flag: str
) -> tuple[list[int], list[int]]:
    """Positions in train that stay for practice, and the others; the same for every `--seed`."""
    if not positions:
        raise InputError("The train split has no examples.")
    if not rows:
        return positions, []
    clusters = grouped(positions, lambda position: game.example("train", position).cluster)
    if rows >= len(clusters):
        raise InputError(f"{flag} {rows} leaves none of train's {len(clusters)} rows.")
    practice, held_back = stratified_split(clusters, lambda c: _label(game, c[0]), rows, 0)
    return sorted(chain(*practice)), list(chain(*held_back))


class Schedule:
    """An endless order of cases. Balanced, it takes each label in turn, so that all are tried.

    With a curriculum, a drawn case is kept with a chance that grows with the spread of rewards
    within its level's groups: a level that is always solved, or never, teaches nothing.
    """

    def __init__(self, game: Game, positions: Sequence[int], settings: ScheduleSettings) -> None:
        self._game, self.positions, self._settings = game, positions, settings
        pools = grouped(positions, lambda p: settings.balance_batches and _label(game, p))
        rng = random.Random(settings.seed)
        self._order: Iterator[int] = cycle(positions)
        if settings.shuffle_dataset:
            self._order = map(next, _reshuffling([_reshuffling(pool, rng) for pool in pools], rng))
        self._drawn, self._spreads = 0, dict[str, float]()

    def take(self, count: int) -> list[Case]:
        return list(islice(self._cases(), count))

    def observe(self, groups: Sequence[Sequence[Rollout]]) -> None:
        for group in groups if self._settings.curriculum else ():
            spread = statistics.pstdev(rollout.reward for rollout in group)
            before = self._spreads.get(group[0].level, spread)
            self._spreads[group[0].level] = spread + _CURRICULUM_MEMORY * (before - spread)

    def chances(self) -> dict[str, float]:
        most = max(self._spreads.values(), default=0)
        return {
            level: max(spread / most, _LEAST_CHANCE) if most else 1.0
            for level, spread in self._spreads.items()
        }

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn, "spreads": dict(self._spreads)}

    def restore(self, drawn: int, spreads: dict[str, float]) -> None:
        list(islice(self._order, drawn - self._drawn))
        self._drawn, self._spreads = drawn, spreads

    def _cases(self) -> Iterator[Case]:
        chances = self.chances()
        for position in self._order:
            self._drawn += 1
            rng = random.Random(f"{self._settings.seed}/{self._drawn}")
            case = Case("train", position)
            if not chances or rng.random() < chances.get(openings(self._game, [case])[0].level, 1):
                yield case._replace(text=self._varied_text(position, rng))

    def _varied_text(self, position: int, rng: random.Random) -> str | None:
        settings = self._settings
        distractors = settings.distractors * (self._drawn > settings.undistracted)
        if not (distractors or settings.word_dropout):
            return None
        text = own = self._game.example("train", position).text
        if distractors and rng.random() < distractors:
            other = self._game.example("train", rng.choice(self.positions)).text
            text = _with_a_needless_sentence(text, other, rng)
        if settings.word_dropout and (words := text.split()):
            text = " ".join([w for w in words if rng.random() >= settings.word_dropout] or words)
        return None if text == own else text


def _with_a_needless_sentence(text: str, other: str, rng: random.Random) -> str:
    """A text's last sentence is taken to be its question, so it stays last and is never lent."""
    own, lent = _SENTENCE_END.split(text), _SENTENCE_END.split(other)[:-1]
    if lent := [sentence for sentence in lent if re.search(r"\d", sentence)] or lent:
        own.insert(rng.randrange(len(own)), rng.choice(lent))
    return " ".join(own)


def _label(game: Game, position: int) -> str:
    return game.example("train", position).answer if game.choices.candidates else ""


def _reshuffling(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items))
