"""Describing a learned format as a response template, by which transformers parses replies."""

import re
from collections.abc import Sequence

from guessgym.calls import Message
from guessgym_train.models.formats.reasoning import ReasoningFormat
from guessgym_train.models.formats.syntax import CallSyntax, pattern_of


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
