"""Telling the user where a file's labels may not be the classes that were meant."""

import re
from collections import Counter
from collections.abc import Sequence

from guessgym.data.labels import LabelSet, label_key
from guessgym.data.splits import grouped
from guessgym.errors import first_few, warn

_LIST_SEPARATOR = re.compile(r"[,;|\n]")


def warn_of_doubtful_labels(labels: LabelSet) -> None:
    """Warn of spellings that were merged, of labels that look alike, and of lists of labels."""
    if labels.merged:
        warn(f"Merged spellings of one label under the first: {_listed(labels.merged, ' = ')}.")
    alike = [group for group in grouped(labels.names, label_key) if len(group) > 1]
    if alike:
        warn(
            f"Kept apart labels that look alike: {_listed(alike, ' and ')}. "
            "If they are one label, spell it one way."
        )
    lists = _lists_of_labels(labels.names)
    if lists:
        warn(
            f"The file looks multi-label: {len(lists)} labels are lists, such as "
            f"{first_few(map(repr, lists), 3)}. Each list is taken as a class of its own."
        )


def _listed(groups: Sequence[Sequence[str]], joiner: str) -> str:
    """Spell out groups of labels, with `joiner` between those of one group."""
    return "; ".join(joiner.join(map(repr, group)) for group in groups)


def _lists_of_labels(names: Sequence[str]) -> list[str]:
    """Return the labels that list numbers, or parts that other labels have too.

    `Paris, France` is no such list, unless other labels have both `Paris` and `France`.
    """
    parts_by_name = {name: _parts_of(name) for name in names}
    uses = Counter(part for parts in parts_by_name.values() for part in parts)
    return [
        name
        for name, parts in parts_by_name.items()
        if len(parts) > 1 and all(part.isdecimal() or uses[part] > 1 for part in parts)
    ]


def _parts_of(name: str) -> set[str]:
    return {part.strip(" []") for part in _LIST_SEPARATOR.split(name)}
