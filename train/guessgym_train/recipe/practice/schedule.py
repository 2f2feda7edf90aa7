"""Which train cases are practised, in what order and in what words."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypeVar

from guessgym.data.splits import grouped
from guessgym.game import Game
from guessgym.types import Case

T = TypeVar("T")

_SENTENCE_END = re.compile(r"(?<=[.!?]) +")


@dataclass(frozen=True)
class Variation:
    """How a row's text is changed each time it is drawn, so that it is not learned by heart."""

    word_dropout: float = 0.0
    rising_cases: int = 0  # Dropout rises from 0 over these, since whole texts are learned sooner.
    distractors: float = 0.0
    undistracted_cases: int = 0  # The first cases get none, since the task is learned first.

    def dropout_at(self, drawn: int) -> float:
        """Return the share of words to leave out of the case that is drawn as number `drawn`."""
        if drawn >= self.rising_cases:
            return self.word_dropout
        return self.word_dropout * drawn / self.rising_cases


class Schedule:
    """An endless order of cases, which depends only on the seed and on how many were drawn."""

    def __init__(
        self,
        game: Game,
        positions: Sequence[int],
        seed: int,
        *,
        shuffled: bool = True,
        balanced: bool = False,
        variation: Variation | None = None,
    ) -> None:
        """A `balanced` schedule takes each label in turn, so that all are tried in a batch."""
        self.positions = positions
        self.drawn = 0
        self._game = game
        self._seed = seed
        self._variation = variation or Variation()

        self._order: Iterator[int]
        if not shuffled:
            self._order = cycle(positions)
        elif balanced and game.choices.candidates:
            by_label = grouped(positions, lambda position: game.example("train", position).answer)
            self._order = _from_each_in_turn(by_label, random.Random(seed))
        else:
            self._order = _from_each_in_turn([positions], random.Random(seed))

    def take(self, count: int) -> list[Case]:
        """Return the next `count` cases."""
        cases = []
        for _ in range(count):
            position = next(self._order)
            self.drawn += 1
            cases.append(Case("train", position, text=self._varied_text(position)))
        return cases

    def skip_to(self, drawn: int) -> None:
        """Go on as if `drawn` cases had been taken, as they were before a checkpoint."""
        while self.drawn < drawn:
            next(self._order)
            self.drawn += 1

    def _varied_text(self, position: int) -> str | None:
        """Return the text of the case that was just drawn, or None to leave it as it is."""
        variation = self._variation
        may_distract = variation.distractors > 0 and self.drawn > variation.undistracted_cases
        if not may_distract and not variation.word_dropout:
            return None

        rng = random.Random(f"{self._seed}/{self.drawn}")
        original = self._game.example("train", position).text
        text = original
        if may_distract and rng.random() < variation.distractors:
            other = self._game.example("train", rng.choice(self.positions)).text
            text = _with_needless_sentence(text, other, rng)
        if variation.word_dropout:
            text = _with_words_dropped(text, variation.dropout_at(self.drawn), rng)
        return None if text == original else text


def _with_needless_sentence(text: str, other: str, rng: random.Random) -> str:
    """Put a sentence of `other` into `text`, if possible one with a number.

    A text's last sentence is taken to be its question, so it stays last and is never lent.
    """
    sentences = _SENTENCE_END.split(text)
    lendable = _SENTENCE_END.split(other)[:-1]
    with_numbers = [sentence for sentence in lendable if re.search(r"\d", sentence)]
    if lendable:
        place = rng.randrange(len(sentences))
        sentences.insert(place, rng.choice(with_numbers or lendable))
    return " ".join(sentences)


def _with_words_dropped(text: str, share: float, rng: random.Random) -> str:
    words = text.split()
    kept = [word for word in words if rng.random() >= share]
    return " ".join(kept or words) or text


def _from_each_in_turn(pools: Sequence[Sequence[int]], rng: random.Random) -> Iterator[int]:
    """Yield one position from each pool, round after round, with the pools in a new order."""
    streams = [_reshuffling(pool, rng) for pool in pools]
    for stream in _reshuffling(streams, rng):
        yield next(stream)


def _reshuffling(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    """Yield all items in a random order, again and again."""
    while True:
        yield from rng.sample(items, len(items))
