"""A row's stamp, which records what model wrote its shorter levels, and from what text."""

import hashlib

from czech_beer_brand_name.photos.records import Record
from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.files import json_line

STAMP = "levels_written"  # the column that holds it
SHORTER_COLUMNS = list(LEVEL_COLUMNS.values())[1:]
_UNRECORDED = "an unrecorded writer"


def levels_of(row: Record) -> dict[str, str]:
    """Return the shorter descriptions that the row has, by column."""
    return {column: row[column] for column in SHORTER_COLUMNS if row.get(column)}


def drop_levels(row: Record) -> None:
    """Remove the row's shorter descriptions, and their stamp."""
    for column in (*SHORTER_COLUMNS, STAMP):
        row.pop(column, None)


def writer_of(row: Record) -> str:
    """Return the model that wrote the row's levels. Several are joined by " and "."""
    return _stamp_of(row).get("model", _UNRECORDED)


def stamp(row: Record, model: str, replaced: dict[str, str]) -> None:
    """Record that `model` wrote the row's levels from its description, as both are now.

    `replaced` are levels that the input still holds, and that these were written instead of.
    """
    row[STAMP] = {
        **_stamp_of(row),
        "model": model,
        "description": _hash(row["description"]),
        "levels": _hash(levels_of(row)),
    }
    if replaced:
        row[STAMP]["replaced"] = _hash(replaced)


def replaces(row: Record, levels: dict[str, str]) -> bool:
    """Say whether the row's levels were written instead of `levels`."""
    return _stamp_of(row).get("replaced") == _hash(levels)


def is_outdated(row: Record) -> bool:
    """Say whether the description was edited since the stamp, while the levels were not."""
    stamped = _stamp_of(row)
    same_levels = stamped.get("levels") == _hash(levels_of(row))
    same_description = stamped.get("description") == _hash(row["description"])
    return same_levels and not same_description


def _stamp_of(row: Record) -> dict[str, str]:
    return row[STAMP] if isinstance(row.get(STAMP), dict) else {}


def _hash(value: object) -> str:
    return hashlib.sha256(json_line(value).encode(errors="replace")).hexdigest()[:8]
