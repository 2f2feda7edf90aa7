"""What an audit finds, and how it names the rows concerned."""

from collections.abc import Sequence
from dataclasses import dataclass

from guessgym.errors import first_few
from guessgym.task import Example

MAX_EXAMPLES_CHECKED = 3_000  # The slower checks take only so many of a split.


@dataclass(frozen=True)
class Finding:
    """Something that is wrong, or may be wrong, with an environment or its data."""

    check: str
    defect: bool  # A defect fails the audit. Anything else is a warning.
    message: str
    rows: Sequence[str] = ()

    def __str__(self) -> str:
        if self.rows:
            return f"{self.message}: {first_few(self.rows)}"
        return f"{self.message}."


def row_name(example: Example) -> str:
    """Return the example's id, with its place in its file if that is known."""
    if example.where:
        return f"{example.id} ({example.where})"
    return example.id
