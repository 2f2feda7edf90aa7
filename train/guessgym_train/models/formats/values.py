"""Reading the value of one argument, in the dialects of JSON that models write."""

import ast
import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_SINGLE_QUOTED_ESCAPE = re.compile(r"\\(?:[\\'\"nrtbf]|x[0-9a-f]{2}|u[0-9a-fA-F]{4}|U[0-9a-f]{8})")
_PIECES = r"""
      (?P<double_quoted> "(?:[^"\\]|\\.)*+" )
    | (?P<single_quoted> '(?:[^'\\]|\\.)*+' )
    | (?P<opening> [\[{] )
    | (?P<closing> [\]}] )
    | (?P<separator> [,:] )
    | (?P<word> [\w.+-]++ ) (?P<is_key> (?=\s*:) )?
"""


def read_literal(text: str, position: int = 0, quote: str = "") -> tuple[object, int]:
    """Return the value that begins at `position`, and where it ends, or raise ValueError.

    The value is JSON, but may have Python's quotes and constants, keys without quotes, and texts
    between two of a format's own `quote`, within which nothing is escaped.
    """
    as_json: list[str] = []
    depth = 0
    while depth > 0 or not as_json:
        piece = _piece_pattern(quote).match(text, position)
        if not piece:
            raise ValueError(f"There is no value at {position}.")
        if piece["opening"]:
            depth += 1
        elif piece["closing"]:
            depth -= 1
        as_json.append(_as_json(piece))
        position = piece.end()
    try:
        # Models also write line breaks into texts as they are, which strict JSON forbids.
        value = json.loads(" ".join(as_json), strict=False)
        # This refuses what no file or request could hold later: NaN, and half a surrogate pair.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise ValueError("The value is nested too deeply.") from None
    return value, position


def typed(written: str, schema: Mapping[str, Any]) -> object:
    """Return the value of an argument that was written without quotes, by its schema's type."""
    try:
        value, end = read_literal(written)
    except ValueError:
        return written
    if written[end:].strip():
        return written
    types = _types_of(schema)
    if value is None and "null" in types:
        return None
    if "string" in types or written in schema.get("enum", ()):
        return written
    return value


@cache
def _piece_pattern(quote: str) -> re.Pattern[str]:
    mark = re.escape(quote) if quote else "(?!)"
    pattern = rf"\s*+ (?: {mark} (?P<raw> .*? ) {mark} | {_PIECES} )"
    return re.compile(pattern, re.VERBOSE | re.DOTALL)


def _as_json(piece: re.Match[str]) -> str:
    if piece["raw"] is not None:
        return json.dumps(piece["raw"])
    if piece["single_quoted"]:
        inside = piece["single_quoted"][1:-1]
        return json.dumps(_SINGLE_QUOTED_ESCAPE.sub(_unescaped, inside))
    if piece["is_key"] is not None:
        return json.dumps(piece["word"])
    return _PYTHON_CONSTANTS.get(piece["word"], piece[0])


def _unescaped(escape: re.Match[str]) -> str:
    try:
        return str(ast.literal_eval(f"'{escape[0]}'"))
    except SyntaxError:
        raise ValueError(f"{escape[0]} is no character.") from None


def _types_of(schema: Mapping[str, Any]) -> set[str]:
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for choice in [*schema.get("anyOf", ()), *schema.get("oneOf", ())]:
        types |= _types_of(choice)
    if schema.get("nullable"):
        types.add("null")
    return types
