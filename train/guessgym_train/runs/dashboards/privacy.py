"""Keeping a user's rows out of the settings that W&B is sent."""

import re
from collections.abc import Collection, Mapping

from guessgym.hashes import digest

_NAME_OR_PATH = re.compile(r"[\w./\\~:@+-]*")
_HASH_LENGTH = 8


def without_texts(arguments: Mapping[str, object], labels: Collection[str]) -> dict[str, object]:
    """Return the arguments with a hash in place of each that may quote rows or name labels.

    Equal values have equal hashes, so runs can still be grouped by them.
    """
    return {
        name: value if _is_harmless(value, labels) else _withheld(value)
        for name, value in arguments.items()
    }


def _is_harmless(value: object, labels: Collection[str]) -> bool:
    """Return whether it is nothing, a number, a list of numbers, or one word that is no label."""
    if isinstance(value, str):
        return bool(_NAME_OR_PATH.fullmatch(value)) and value not in labels
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) for item in value)
    return value is None or isinstance(value, int | float)


def _withheld(value: object) -> str:
    return f"<withheld {digest(str(value))[:_HASH_LENGTH]}>"
