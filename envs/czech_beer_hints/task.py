"""Name the brand from as few parts of a description as you dare."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from czech_beer_brand_name.rows import BeerRow
from czech_beer_brand_name.task import BeerDataConfig, BeerTask
from guessgym.data.splits import shuffled
from guessgym.replies import last_tag, split_reasoning
from guessgym.task import Example, Messages

_ASK = "<ask>more</ask>"
# verifiers' command line hands a list over as JSON text.
Rewards = Annotated[list[float], BeforeValidator(lambda v: json.loads(v) if type(v) is str else v)]


class CzechBeerHintsConfig(BeerDataConfig):
    part_rewards: Rewards = Field(
        [2.0, 1.5, 1.25, 1.0], min_length=1, description="for a right guess after 0, 1, ... hints"
    )


class CzechBeerHints(BeerTask[CzechBeerHintsConfig]):
    """Name a Czech beer, asking for more of its description only if you must.

    An example's `data` is the number of hints given so far.
    """

    config_class = CzechBeerHintsConfig
    gymnasium_defaults: ClassVar[Mapping[str, Any]] = {"format_reward_weight": 0.05}
    training_settings: ClassVar[Mapping[str, Any]] = {
        **BeerTask.training_settings,
        "max_steps": 160,
        "prompts_per_step": 10,
        "num_generations": 24,
        "annealing": 0.75,  # hints pay only once it can use them, and by then it would never ask
        "eval_steps": 0,
    }
    moves = (_ASK,)

    def load(self) -> tuple[list[Example], list[Example]]:
        rows, held_out = self.split_rows()
        self.weights = {**self.weights, "hints": 0.0}
        self.instructions += f" Or reply {_ASK} to read on; each hint lowers the reward."
        return self._examples(rows), self._examples(held_out)

    def messages(self, example: Example) -> Messages:
        return super().messages(replace(example, text=self._part(example)))

    def follow_up(self, example: Example, reply: str) -> tuple[Example, str] | None:
        visible = split_reasoning(reply)[0]
        asks = (last_tag(visible, "ask") or "").strip().lower() == "more"
        if not asks or last_tag(visible, self.answer_tag) is not None or not self._more(example):
            return None
        further = replace(example, data=example.data + 1)
        return further, self._part(further)

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        guess, metrics = super().judge(example, reply)
        return guess, {**metrics, "hints": float(example.data)}

    def multiplier(self, example: Example) -> float:
        return float(self.config.part_rewards[example.data])

    def blind_replies(self, example: Example, rng: random.Random) -> Sequence[str]:
        guesses = list(super().blind_replies(example, rng))
        return guesses + [_ASK] * len(guesses) * self._more(example)

    def fixed_openings(self) -> Mapping[str, Sequence[str]]:
        counts = range(len(self.config.part_rewards))
        return {f"{count} hint{'s' * (count != 1)}": [_ASK] * count for count in counts}

    def classical_baseline(self) -> tuple[str, list[str]]:
        from guessgym.evaluation.classical import tfidf_answers

        openings = [replace(e, text=self._part(e)) for e in self.examples("eval")]
        return "TF-IDF, 0 hints", tfidf_answers(self.examples("train"), openings)

    def shown(self, example: Example) -> Any:
        return [*self._system_turn, self.instructions, example.text, len(self.config.part_rewards)]

    def _more(self, example: Example) -> bool:
        return bool(example.data + 1 < len(self.config.part_rewards))

    def _part(self, example: Example) -> str:
        words, parts = example.text.split(), len(self.config.part_rewards)
        # Rounded up, so that the first part of a very short text is not the empty one.
        start, end = (-(-len(words) * part // parts) for part in (example.data, example.data + 1))
        return " ".join(words[start:end])

    def _examples(self, rows: list[BeerRow]) -> list[Example]:
        return [
            Example(
                row.id,
                row.descriptions["detailed"],
                self.labels[row.brand],
                data=0,
                where=row.where,
            )
            for row in shuffled(rows, self.config.seed)
        ]
