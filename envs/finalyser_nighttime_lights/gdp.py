"""Read GDP by country code and year, from Kaggle's melted table or the World Bank's own."""

import re
from collections.abc import Iterator
from pathlib import Path

from guessgym.data.tables import Columns, Row, stream_rows
from guessgym.errors import InputError

_CODE_COLUMNS = ("code", "country_code", "countryiso3code", "ref_area", "iso3")
_YEAR_COLUMNS = ("year", "time", "date", "time_period")
_VALUE_COLUMNS = ("gdp", "value", "obs_value")
_YEAR_AS_CELL = re.compile(r"(\d{4})([.,]0)?")
_YEAR_AS_HEADER = re.compile(r"(\d{4})(_\[yr\d{4}\])?")


def read_gdp(path: Path, encoding: str | None = None) -> dict[tuple[str, int], float]:
    """Return each positive GDP in the table, by the country's code and the year."""
    gdp: dict[tuple[str, int], float] = {}
    for row in stream_rows(path, Columns([_CODE_COLUMNS]), encoding):
        for year, value in _values_by_year(row):
            if value is None or value <= 0:
                continue
            country = row.required(*_CODE_COLUMNS).upper()
            first_value = gdp.setdefault((country, year), value)
            if value != first_value:
                raise InputError(
                    f"{row.where}: a second, different value for {country} in {year}. "
                    "The table must hold one indicator, GDP in US$."
                )
    if not gdp:
        raise InputError(f"{path}: no GDP values. Expected columns year and gdp, or one a year.")
    return gdp


def _values_by_year(row: Row) -> Iterator[tuple[int, float | None]]:
    """Yield a row's years and values. It names its one year, or has a column for each."""
    written = row.text(*_YEAR_COLUMNS)
    if written:
        year = _YEAR_AS_CELL.fullmatch(written)
        if not year:
            raise InputError(f"{row.where}: {written!r} is not a year.")
        yield int(year[1]), row.number_in(*_VALUE_COLUMNS)
    elif row.text(*_VALUE_COLUMNS):
        raise InputError(f"{row.where}: a value without a year.")
    for column in row.cells:
        year = _YEAR_AS_HEADER.fullmatch(column)
        if year:
            yield int(year[1]), row.number_in(column)
