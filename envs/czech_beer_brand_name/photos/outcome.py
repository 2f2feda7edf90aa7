"""Count what a dataset-building command did, for its closing report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from czech_beer_brand_name.mentions import mask
from guessgym.data.labels import LabelSet
from guessgym.errors import first_few, warn


@dataclass
class Outcome:
    """The counts of one command, which grow as it works."""

    written: int = 0  # rows
    kept: int = 0  # rows that an earlier run finished
    updated: int = 0  # those of them that followed a new name or label
    dropped: int = 0  # rows that are no longer in the input
    masked: int = 0  # mentions of a brand
    cut: int = 0  # texts that the model did not shorten
    failures: list[str] = field(default_factory=list)  # a message for each row that failed


def warn_of_other_models(writers: Sequence[str], model: str) -> None:
    """Warn that rows were kept which `model` did not write. `writers` has an entry for each."""
    if writers:
        warn(
            f"Kept {len(writers)} rows written by {first_few(dict.fromkeys(writers), 3)}. "
            f"--redo asks {model} for them again."
        )


class Masker:
    """Masks a brand under every name that any row gives it, and counts the mentions.

    Each of `entries` is a brand, its aliases, and where they were read.
    """

    def __init__(
        self, entries: Iterable[tuple[str, Iterable[str], str]], outcome: Outcome, enabled: bool
    ) -> None:
        self._labels = LabelSet(entries)
        self._outcome = outcome
        self._enabled = enabled

    def mask(self, text: str, brand: str) -> str:
        """Return the text with the brand masked, unless masking is off."""
        if not self._enabled:
            return text
        spellings = self._labels.spellings[self._labels[brand]]
        masked_text, count = mask(text, spellings)
        self._outcome.masked += count
        return masked_text
