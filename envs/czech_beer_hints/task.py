"""Name the brand from as few parts of a description as you dare."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from czech_beer_brand_name.rows import BeerRow
from czech_beer_brand_name.task import BeerDataConfig, BeerTask
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import MAY_BE_JSON, Example, Messages

_ASK = "<ask>more</ask>"
Rewards = Annotated[list[float], MAY_BE_JSON]


class CzechBeerHintsConfig(BeerDataConfig):
    """The arguments of `CzechBeerHints`."""

    part_rewards: Rewards = Field(
        [2.0, 1.5, 1.25, 1.0], min_length=1, description="for a right guess after 0, 1, ... hints"
    )
    name_first: bool = Field(True, description="a trained guess says its brand before the tag")


class CzechBeerHints(BeerTask[CzechBeerHintsConfig]):
    """Name a Czech beer, asking for more of its description only if you must.

    An example's `data` is the number of hints given so far.
    """

    config_class = CzechBeerHintsConfig
    gymnasium_defaults: ClassVar[Mapping[str, Any]] = {"format_reward_weight": 0.05}
    training_settings: ClassVar[Mapping[str, Any]] = {
        **BeerTask.training_settings,
        "max_steps": 200,
        "num_generations": 20,
        "word_dropout": 0.4,  # a part is short already, and with more the hints are not learned
        "annealing": 0.75,  # hints pay only once it can use them, and by then it would never ask
        "eval_steps": 0,
    }
    moves = (_ASK,)

    def load(self) -> tuple[list[Example], list[Example]]:
        """Read the rows, split them, and tell the player how to ask."""
        rows, held_out = self.read_and_split()
        self.weights = {**self.weights, "hints": 0.0}
        self.instructions += f" Or reply {_ASK} to read on; each hint lowers the reward."
        return self.splits_of(rows, held_out)

    def examples_of(self, row: BeerRow) -> list[Example]:
        """Return the row's one example, of which no hint has been given."""
        example = row.example(row.id, row.descriptions["detailed"], self.labels[row.brand])
        return [replace(example, data=0)]

    def reply(self, answer: str) -> str:
        """Return a guess that begins with its brand, as in "Kozel <guess>Kozel</guess>".

        Asking then competes with each brand for the first token, and wins where no brand stands
        out. If a guess began with its tag, the model would have to choose between guessing and
        asking before it knew how sure it is.
        """
        tagged = super().reply(answer)
        return f"{answer} {tagged}" if self.config.name_first else tagged

    def messages(self, example: Example) -> Messages:
        """Return a prompt that shows only the current part."""
        return super().messages(replace(example, text=self._part(example)))

    def follow_up(self, example: Example, reply: str) -> tuple[Example, str] | None:
        """Give the next part to a reply that asks for one and makes no guess."""
        visible = split_reasoning(reply)[0]
        asks = (last_tag(visible, "ask") or "").strip().lower() == "more"
        guesses = last_tag(visible, self.answer_tag) is not None
        if guesses or not asks or not self._has_more(example):
            return None
        further = replace(example, data=example.data + 1)
        return further, self._part(further)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Judge the guess, and count the hints that it took."""
        guess, metrics = super().judge(example, reply)
        return guess, {**metrics, "hints": float(example.data)}

    def multiplier(self, example: Example) -> float:
        """Return the reward for the number of hints given so far."""
        return float(self.config.part_rewards[example.data])

    def blind_replies(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return guesses and, while a part is left, as many requests for it."""
        guesses = list(super().blind_replies(example, rng))
        if not self._has_more(example):
            return guesses
        return guesses + [_ASK] * len(guesses)

    def fixed_openings(self) -> Mapping[str, Sequence[str]]:
        """Return a baseline for each number of hints."""
        openings = {}
        for count in range(len(self.config.part_rewards)):
            name = "1 hint" if count == 1 else f"{count} hints"
            openings[name] = [_ASK] * count
        return openings

    def classical_baseline(self) -> tuple[str, list[str]]:
        """Return TF-IDF's answers to the first parts alone."""
        from guessgym.evaluation.classical import tfidf_answers

        openings = [replace(example, text=self._part(example)) for example in self.examples("eval")]
        return "TF-IDF, 0 hints", tfidf_answers(self.examples("train"), openings)

    def shown(self, example: Example) -> object:
        """Return the whole description, since a player may ask for all of it."""
        return [*self._system_turn, self.instructions, example.text, len(self.config.part_rewards)]

    def _has_more(self, example: Example) -> bool:
        return bool(example.data + 1 < len(self.config.part_rewards))

    def _part(self, example: Example) -> str:
        """Return the words that the latest hint shows."""
        words = example.text.split()
        parts = len(self.config.part_rewards)
        # Rounded up, so that the first part of a very short text is not the empty one.
        start = math.ceil(len(words) * example.data / parts)
        end = math.ceil(len(words) * (example.data + 1) / parts)
        return " ".join(words[start:end])
