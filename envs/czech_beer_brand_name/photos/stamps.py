"""A row's record of which model wrote its shorter levels, and from what."""

import hashlib
from typing import Any

from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.files import json_line

STAMP = "levels_written"
SHORTER_COLUMNS = list(LEVEL_COLUMNS.values())[1:]
_UNRECORDED = "an unrecorded writer"


def levels_of(row: dict[str, Any]) -> dict[str, str]:
    return {column: row[column] for column in SHORTER_COLUMNS if row.get(column)}


def drop_levels(row: dict[str, Any]) -> None:
    for column in (*SHORTER_COLUMNS, STAMP):
        row.pop(column, None)


def writer_of(row: dict[str, Any]) -> str:
    return _stamp(row).get("model", _UNRECORDED)


def stamp(row: dict[str, Any], model: str, replaced: dict[str, str]) -> None:
    """`replaced` are levels that the input still holds, and that these were written instead of."""
    row[STAMP] = {
        **_stamp(row),
        "model": model,
        "description": _hash(row["description"]),
        "levels": _hash(levels_of(row)),
        **({"replaced": _hash(replaced)} if replaced else {}),
    }


def replaces(row: dict[str, Any], levels: dict[str, str]) -> bool:
    return _stamp(row).get("replaced") == _hash(levels)


def is_outdated(row: dict[str, Any]) -> bool:
    """Its description was edited since, and its levels were not edited along with it."""
    was = _stamp(row)
    untouched = was.get("levels") == _hash(levels_of(row))
    return untouched and was.get("description") != _hash(row["description"])


def _stamp(row: dict[str, Any]) -> dict[str, str]:
    return row[STAMP] if isinstance(row.get(STAMP), dict) else {}


def _hash(value: object) -> str:
    return hashlib.sha256(json_line(value).encode(errors="replace")).hexdigest()[:8]
