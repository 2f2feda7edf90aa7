"""Reading a tool call that a person types, such as `price(item="lamp")` or `price(lamp)`."""

import ast
import re
from collections.abc import Sequence

from guessgym.calls import Message, tool_call
from guessgym.tools.protocol import name_of
from guessgym.types import ToolSchema

_CALL = re.compile(r"\[?(?P<name>[\w.-]+)\((?P<arguments>.*)\)\]?", re.DOTALL)


def typed_call(text: str, schemas: Sequence[ToolSchema]) -> Message | None:
    """Return the call that the text is, or None if it calls none of these tools."""
    found = _CALL.fullmatch(text.strip())
    if not found:
        return None
    for schema in schemas:
        if name_of(schema) == found["name"]:
            parameters = list(schema["function"]["parameters"].get("properties", {}))
            return tool_call(0, 0, found["name"], _arguments(found["arguments"], parameters))
    return None


def _arguments(text: str, parameters: Sequence[str]) -> dict[str, object]:
    """Read Python literals, by position or by name. Other text is the first argument as it is."""
    try:
        call = ast.parse(f"f({text})", mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError(text)
        values = [ast.literal_eval(value) for value in call.args]
        named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError):
        return dict.fromkeys(parameters[:1], text)
    return dict(zip(parameters, values, strict=False)) | named
