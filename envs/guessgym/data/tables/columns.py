"""The columns that a table must have, and how their names are compared."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from guessgym.data.tables.cells import cell_text
from guessgym.errors import InputError, first_few

# Given the first row of a file without a header, it returns the columns' names, or None.
HeaderGuess = Callable[[list[str]], list[str] | None]

_COLUMN_NUMBER = re.compile(r"[1-9][0-9]{0,3}")
_WORD_SEPARATORS = re.compile(r"[\s_-]+")
_MOST_NAMES_SHOWN = 12
_LONGEST_NAME_SHOWN = 40


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Return a column's name without differences of case, spacing or Unicode form."""
    trimmed = unicodedata.normalize("NFKC", name).strip(" \t\r\n\ufeff")
    return _WORD_SEPARATORS.sub("_", trimmed.lower())


def header_keys(header: Iterable[object]) -> list[str]:
    """Return the `column_key` of each cell of a header."""
    return [column_key(cell_text(name)) for name in header]


def repeated_keys(keys: Iterable[str]) -> tuple[str, ...]:
    """Return the keys that several columns share. Columns without a name do not count."""
    return tuple(key for key, count in Counter(keys).items() if key and count > 1)


class Columns:
    """The columns that a reader wants of a table."""

    def __init__(
        self,
        wanted: Sequence[str | Sequence[str]],
        headerless: HeaderGuess | None = None,
        text_first: bool = False,
        hint: str = "",
    ) -> None:
        """Take each wanted column's name, or the several names that it may have.

        With `text_first`, the first column is free text, which may spill into unnamed columns.
        `hint` ends the error about a missing column.
        """
        self._wanted = [[names] if isinstance(names, str) else list(names) for names in wanted]
        self.headerless = headerless
        self.text_first = text_first
        self.hint = hint

    @property
    def numbers(self) -> list[int]:
        """The columns' positions, counted from 1, if all are given by number. Else it is empty."""
        all_names = [name for names in self._wanted for name in names]
        if not all(_COLUMN_NUMBER.fullmatch(name) for name in all_names):
            return []
        return [int(name) for name in all_names]

    def missing(self, header: Iterable[object]) -> list[str]:
        """Return the first name of each wanted column that `header` lacks."""
        present = set(header_keys(header))
        return [names[0] for names in self._wanted if present.isdisjoint(map(column_key, names))]

    def positions(self, header: Iterable[object]) -> list[int]:
        """Return the index of each wanted column in a header that has them all."""
        keys = header_keys(header)
        positions = []
        for names in self._wanted:
            present = [key for key in map(column_key, names) if key in keys]
            positions.append(keys.index(present[0]))
        return positions

    def refuse_repeats(self, where: str | Path, repeated: Sequence[str]) -> None:
        """Raise an error if a wanted column is among the `repeated` keys."""
        for names in self._wanted:
            for key in map(column_key, names):
                if key in repeated:
                    raise repeat_error(where, key)

    def error(self, where: str | Path, header: Sequence[object], hint: str = "") -> InputError:
        """Return the error for a header that lacks a wanted column."""
        names = [repr(cell_text(name)[:_LONGEST_NAME_SHOWN]) for name in header]
        found = first_few(names, _MOST_NAMES_SHOWN)
        message = f"{where}: no column {self.missing(header)[0]!r}. Found: {found}. {hint}"
        return InputError(message.rstrip())


def repeat_error(where: str | Path, key: str) -> InputError:
    """Return the error for reading a column whose name another column has too."""
    return InputError(f"{where}: the column {key!r} appears twice, case and spacing aside.")
