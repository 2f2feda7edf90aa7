"""Count the words of a text by numbering them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from guessgym.task import Example
from word_count.task import WordCount


class WordCountAloud(WordCount):
    """Number the words of a text, and then give their count. Only the count is scored."""

    instructions = (
        "Count the words in the text below. A word is a run of non-space characters. "
        "Repeat each word with its number, and then reply as <word_count>number</word_count>."
    )
    learns_from_labels = False  # A reply is written freely, and is not one of a closed set.
    shows_its_work = True
    training_settings: ClassVar[Mapping[str, Any]] = {"scale_rewards": "success"}

    @property
    def choices(self) -> tuple[str, ...]:
        """There is no closed set of replies to explore."""
        return ()

    def gold_reply(self, example: Example) -> str:
        """Return each word followed by its number, and then the last number in its tag."""
        numbered = [f"{word} {number}" for number, word in enumerate(example.text.split(), 1)]
        return " ".join([*numbered, self.reply(example.answer)])
