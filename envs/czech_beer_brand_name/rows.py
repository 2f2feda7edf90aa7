"""The rows of a beer dataset."""

from dataclasses import dataclass
from pathlib import Path

from guessgym.data.copies import fingerprint
from guessgym.data.tables import Columns, Row, stream_rows
from guessgym.errors import InputError
from guessgym.task import Example

LEVEL_COLUMNS = {
    "detailed": "description",
    "short": "description_short",
    "brief": "description_brief",
    "minimal": "description_minimal",
}


@dataclass(frozen=True, slots=True)
class BeerRow:
    """One bottle: its brand, and a description at each level that it has."""

    position: int
    where: str
    brand: str
    aliases: list[str]
    descriptions: dict[str, str]  # by level
    fingerprints: tuple[str, ...]  # of every description, the detailed one first

    @property
    def id(self) -> str:
        """A name for the row. Its own id often holds the brand, and players see ids."""
        return f"row-{self.position}"

    def example(self, name: str, text: str, brand: str, level: str = "all") -> Example:
        """Make an example of this row, which is a copy of any that shares a description with it."""
        return Example(
            name,
            text,
            brand,
            level,
            group=self.fingerprints[0],
            where=self.where,
            position=self.position,
            fingerprints=self.fingerprints,
        )


def brand_of(row: Row) -> str:
    """Return the row's brand, which it must have."""
    brand = row.label("brand")
    if not brand:
        raise InputError(f"{row.where}: 'brand' is missing or empty.")
    return brand


def read_rows(path: str | Path, encoding: str | None = None) -> list[BeerRow]:
    """Read a table that has a brand and a description in each row."""
    rows = []
    table = stream_rows(path, Columns(["brand", "description"]), encoding)
    for position, row in enumerate(table, 1):
        row.required("description")
        cells = {level: row.text(column) for level, column in LEVEL_COLUMNS.items()}
        descriptions = {level: text for level, text in cells.items() if text}
        fingerprints = tuple(map(fingerprint, descriptions.values()))
        aliases = row.items("aliases")
        rows.append(
            BeerRow(position, row.where, brand_of(row), aliases, descriptions, fingerprints)
        )
    return rows
