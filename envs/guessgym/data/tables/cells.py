"""Turning a cell's value into text."""

import math
import unicodedata

from guessgym.files import json_line


def cell_text(value: object) -> str:
    """Return the text that a cell stands for, trimmed and in one Unicode form."""
    if isinstance(value, str):
        if value.isascii() and "\r" not in value:  # most cells, and much quicker
            return value.strip()
        text = value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ")
        return unicodedata.normalize("NFC", text.strip())
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # spreadsheets turn 1 into 1.0
        return str(int(value))
    return str(value)


def written_text(value: object) -> str:
    """Return the text to write for a value that the output's format cannot hold."""
    text = json_line(value).strip() if isinstance(value, list | dict) else str(value)
    return without_lone_surrogates(text)


def without_lone_surrogates(text: str) -> str:
    """Replace each half of a Unicode character, which no encoding can store, by its escape."""
    return text.encode(errors="backslashreplace").decode()
