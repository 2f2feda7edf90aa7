"""Count the words of a text."""

import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from pydantic import Field, model_validator

from guessgym.data.copies import fingerprint
from guessgym.data.decoding import read_text
from guessgym.data.numbers import parse_number
from guessgym.errors import InputError
from guessgym.replies import read_answer, undecorated
from guessgym.task import Example, PathText, Task, TaskConfig
from word_count.prose import generate_text

TextSource = Callable[[random.Random, int], str]

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}|[0-9]{1,3}[^0-9.eE]{1,3}[0-9]{3}")  # 1,000 too
_PARTIAL_CREDIT: dict[int | None, float] = {0: 1.0, 1: 0.5, 2: 0.2}
_ATTEMPTS = 200
_LARGEST_GRID = 50


class WordCountConfig(TaskConfig):
    """The arguments of `WordCount`."""

    num_examples: int = Field(100, ge=1, description="train texts; eval has a fifth, at least 20")
    min_words: int = Field(5, ge=1, description="shortest text")
    max_words: int = Field(50, ge=1, le=100_000, description="longest text")
    seed: int = Field(42, description="chooses the texts")
    text_path: PathText | None = Field(None, description="cut passages from this text file")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_words > self.max_words:
            raise ValueError(f"min_words={self.min_words} is above max_words={self.max_words}.")
        return self


class WordCount(Task[WordCountConfig]):
    """Count the words of a text."""

    config_class = WordCountConfig
    weights = {"exact_match_reward": 1.0, "format_reward": 0.2, "partial_credit_reward": 0.1}
    success_metric = "exact_match_reward"
    eval_size_argument = "num_examples"
    verifiers_id = "word_count"
    answer_tag = "word_count"
    instructions = (
        "Count the words in the text below. A word is a run of non-space characters. "
        "Reply as <word_count>number</word_count>."
    )

    def load(self) -> tuple[list[Example], list[Example]]:
        """Draw the eval texts, and then train texts that copy none of them."""
        count = self.config.num_examples
        if len(self._lengths) <= _LARGEST_GRID:
            self.answer_grid = [str(length) for length in self._lengths]
        train_source, eval_source = self._sources()
        held_out = self._draw("eval", max(count // 5, 20), eval_source, set())
        in_eval = {fingerprint(example.text) for example in held_out}
        return self._draw("train", count, train_source, in_eval), held_out

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Score the guess by how far it is from the count."""
        guess = undecorated(read_answer(reply, self.answer_tag))
        count = parse_number(guess) if _INTEGER.fullmatch(guess) else None
        distance = None if count is None else abs(int(count) - int(example.answer))
        return guess, {
            "exact_match_reward": float(distance == 0),
            "format_reward": float(bool(guess)),
            "partial_credit_reward": _PARTIAL_CREDIT.get(distance, 0.0),
        }

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return the possible counts, or a sample of them if there are many."""
        return self.answer_grid or [str(n) for n in rng.sample(self._lengths, _LARGEST_GRID)]

    @property
    def _lengths(self) -> range:
        return range(self.config.min_words, self.config.max_words + 1)

    def _sources(self) -> tuple[TextSource, TextSource]:
        """Return where train and eval texts come from. A user's file is cut in two for them."""
        config = self.config
        if not config.text_path:
            return generate_text, generate_text
        words = read_text(config.text_path, config.encoding).split()
        if len(words) < 2 * config.max_words:
            raise InputError(
                f"{config.text_path}: {len(words)} words, but max_words={config.max_words} "
                "needs twice as many, so that train and eval do not overlap."
            )
        boundary = len(words) - max(len(words) // 6, config.max_words)
        return partial(_passage, words[:boundary]), partial(_passage, words[boundary:])

    def _draw(self, split: str, count: int, source: TextSource, banned: set[str]) -> list[Example]:
        """Draw `count` texts whose fingerprints are not `banned`."""
        config = self.config
        rng = random.Random(f"{config.seed}/{split}")
        examples = []
        for position in range(1, count + 1):
            for _ in range(_ATTEMPTS):
                length = rng.randint(config.min_words, config.max_words)
                text = source(rng, length)
                if fingerprint(text) not in banned:
                    break
            else:
                raise InputError("Too few different texts: raise max_words or give a longer text.")
            examples.append(Example(f"{split}-{position}", text, str(length)))
        return examples


def _passage(words: list[str], rng: random.Random, length: int) -> str:
    """Return a run of `length` words from a random place."""
    start = rng.randint(0, len(words) - length)
    return " ".join(words[start : start + length])
