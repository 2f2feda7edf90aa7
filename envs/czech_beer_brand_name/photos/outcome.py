"""What a dataset-building command did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from czech_beer_brand_name.mentions import mask
from guessgym.data.labels import LabelSet
from guessgym.errors import first_few, warn


@dataclass
class Outcome:
    written: int = 0
    kept: int = 0  # rows that an earlier run finished
    updated: int = 0  # those of them that followed a new name or label
    dropped: int = 0
    masked: int = 0
    cut: int = 0
    failures: list[str] = field(default_factory=list)


def warn_of_other_models(writers: Sequence[str], model: str) -> None:
    """`writers` has an entry for each row."""
    if writers:
        warn(
            f"Kept {len(writers)} rows written by {first_few(dict.fromkeys(writers), 3)}. "
            f"--redo asks {model} for them again."
        )


class Masker:
    """Masks a brand under every name that any row gives it, and counts the mentions."""

    def __init__(
        self, entries: Iterable[tuple[str, Iterable[str], str]], outcome: Outcome, enabled: bool
    ) -> None:
        self._labels, self._outcome, self._enabled = LabelSet(entries), outcome, enabled

    def __call__(self, text: str, brand: str) -> str:
        if not self._enabled:
            return text
        text, count = mask(text, self._labels.spellings[self._labels[brand]])
        self._outcome.masked += count
        return text
