"""A cell as text."""

import math
import unicodedata
from typing import Any

from guessgym.files import json_line


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        if value.isascii() and "\r" not in value:  # most cells, and much quicker
            return value.strip()
        text = value.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip()
        return unicodedata.normalize("NFC", text)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():  # spreadsheets turn 1 into 1.0
        return str(int(value))
    return str(value)


def written_text(value: Any) -> str:
    """A value for a format that cannot hold it. Half of a character becomes its escape."""
    text = json_line(value).strip() if isinstance(value, list | dict) else str(value)
    return text.encode(errors="backslashreplace").decode()
