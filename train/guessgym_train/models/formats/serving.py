"""How servers parse a learned format: transformers by a response template, and Ollama by itself."""

import re
from collections.abc import Sequence

from guessgym.calls import Message
from guessgym_train.models.formats.reasoning import ReasoningFormat
from guessgym_train.models.formats.syntax import CallSyntax, pattern_of
from guessgym_train.models.formats.template import Tools


def response_template(
    syntax: CallSyntax, reasoning: ReasoningFormat, stops: Sequence[str]
) -> Message | None:
    """Return the template, if each call has JSON arguments and its own opening and closing."""
    stand_alone = pattern_of(syntax.closing + syntax.opening)
    if syntax.listed or pattern_of(syntax.between or "") not in ("", stand_alone):
        return None
    any_stop = "|".join(map(re.escape, stops))
    opening = rf"\s*{pattern_of(syntax.opening)}"
    closing = pattern_of(syntax.closing)
    if not closing:
        closing = rf"(?<=\}})(?=\s*(?:{pattern_of(syntax.opening)}|{any_stop}))"
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "tool_calls": {
            "open_pattern": opening + syntax.name_pattern,
            "close_pattern": closing,
            "repeats": True,
            "content": "json",
            "transform": call,
        },
        "content": {"close_pattern": rf"\s*(?:{any_stop})", "content": "text"},
    }
    # The reply begins at the end of the prompt, or at the tag of reasoning that ends the prompt.
    reply_start = r"\Z"
    if reasoning.is_native:
        fields["reasoning_content"] = {
            "open": reasoning.start.strip(),
            "close": reasoning.end.strip(),
            "content": "text",
        }
        opened = re.escape(reasoning.start.strip()) + r"\s*"
        reply_start = rf"(?={opened}\Z)|(?<!{opened})\Z"
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": reply_start,
        "fields": fields,
    }


def misread_by_ollama(syntax: CallSyntax, tools: Tools) -> list[str]:
    """Return the names of the tools whose calls Ollama would drop in this syntax.

    It takes any object with the key `name` for a whole call, and looks in that for the arguments.
    """
    if syntax.listed or '"name"' in syntax.opening:
        return []
    functions = [tool["function"] for tool in tools]
    return [each["name"] for each in functions if _has_key_called_name(each.get("parameters"))]


def _has_key_called_name(schema: object) -> bool:
    if isinstance(schema, list):
        return any(map(_has_key_called_name, schema))
    if not isinstance(schema, dict):
        return False
    properties = schema.get("properties")
    if isinstance(properties, dict) and "name" in properties:
        return True
    return _has_key_called_name(list(schema.values()))
