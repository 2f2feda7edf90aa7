"""Translating the messages of other formats into OpenAI's, and refusing what is not understood.

These are read: ShareGPT's `from` and `value`, Anthropic's blocks, OpenAI's legacy `function_call`,
and the `<tool_call>` tags of Hermes and Qwen.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from guessgym.calls import Message, is_text_part
from guessgym.errors import InputError

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_KNOWN_FIELDS = {
    *("role", "content", "refusal", "tool_calls", "function_call", "tool_call_id", "name"),
    *("weight", *_REASONING_FIELDS),
    *("id", "timestamp", "created_at", "metadata", "annotations"),  # A model never sees these.
}
_ARGUMENT_FIELDS = ("arguments", "args", "parameters", "input")
_CALL_FIELDS = {"id", "type", "index", "name", *_ARGUMENT_FIELDS}
_CALL_MARK = re.compile(
    r"</?tool_call>|<functioncall>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call"
)


class _NotUnderstood(Exception):
    """A message cannot be translated. The text continues a sentence that names the message."""


def in_openai_form(
    written: list[Mapping[str, Any]], where: str, has_tools: bool, is_taught: bool
) -> list[Message]:
    """Translate a chat. Its messages may keep a `weight` of 0, and their `reasoning_content`.

    Tags in a text stand for calls only if the chat `has_tools`. A chat that `is_taught` may have
    no unknown field, since that could say what to leave out.
    """
    chat: list[Message] = []
    for number, message in enumerate(written, 1):
        try:
            fields = _standard_fields(message, is_taught)
            chat += _translated(fields, has_tools)
        except _NotUnderstood as error:
            raise InputError(f"{where}: message {number} {error}") from None
    return chat


def _standard_fields(written: Mapping[str, Any], is_taught: bool) -> Message:
    """Return the message under OpenAI's names, without the nulls that Parquet pads it with."""
    fields = {name: value for name, value in written.items() if value is not None}
    if "from" in fields and "role" not in fields:
        fields["role"] = fields.pop("from")
    if "value" in fields and "content" not in fields:
        fields["content"] = fields.pop("value")

    role = str(fields.get("role")).strip().lower()
    if role == "function_call":
        fields["role"] = "assistant"
        fields["tool_calls"] = fields.pop("content", "")
    elif "role" in fields:
        fields["role"] = _ROLES.get(role, role)
    else:
        raise _NotUnderstood("has no role.")

    unknown = [
        name for name in fields if name not in _KNOWN_FIELDS and fields[name] not in ("", [])
    ]
    if unknown and (is_taught or "content" not in fields):
        raise _NotUnderstood(f"has the field {unknown[0]!r}, which is not understood.")
    return fields


def _translated(fields: Message, has_tools: bool) -> list[Message]:
    """Return the messages that one message stands for."""
    if fields["role"] == "assistant":
        return [_assistant_message(fields, has_tools)]
    if fields.get("tool_calls") or fields.get("function_call"):
        raise _NotUnderstood("makes a call, which only the assistant can do.")

    content = fields.get("content")
    if fields["role"] in ("user", "tool"):
        if (
            has_tools
            and isinstance(content, str)
            and content.lstrip().startswith("<tool_response>")
        ):
            return _tagged_results(content, fields)
        blocks, content = _split_blocks(content, "tool_result")
        if blocks:
            results = [_result_of_block(block) for block in blocks]
            return [*results, {"role": "user", "content": content}] if content else results
    return [fields]


def _assistant_message(fields: Message, has_tools: bool) -> Message:
    """Gather the text, the calls and the reasoning, from wherever the format keeps them."""
    content = fields.get("content", fields.get("refusal"))
    calls = _listed_calls(fields.get("tool_calls")) + _listed_calls(fields.get("function_call"))
    call_blocks, content = _split_blocks(content, "tool_use")
    calls += call_blocks
    thoughts, content = _split_blocks(content, "thinking")
    if has_tools and isinstance(content, str) and _CALL_MARK.search(content):
        tagged, content = _split_tags(content, "tool_call")
        if _CALL_MARK.search(content):
            raise _NotUnderstood('has a call as text that cannot be read. Use "tool_calls".')
        calls += [call for text in tagged for call in _listed_calls(text)]

    message: Message = {"role": "assistant", "content": content}
    message["tool_calls"] = [_standard_call(call) for call in calls]
    reasoning = [fields[name] for name in _REASONING_FIELDS if fields.get(name)]
    reasoning += [block.get("thinking") for block in thoughts]
    if not all(isinstance(text, str) for text in reasoning):
        raise _NotUnderstood("has reasoning that is not text.")
    if reasoning:
        message["reasoning_content"] = "\n\n".join(dict.fromkeys(reasoning))

    weight = fields.get("weight", 1)
    if weight not in (0, 1):
        raise _NotUnderstood(f"has the weight {weight!r}. It must be 0 or 1.")
    if weight == 0:
        message["weight"] = 0
    return message


def _listed_calls(written: object) -> list[object]:
    """Return the calls in a list, or in one object, either of which may be JSON text."""
    if not written:
        return []
    if isinstance(written, str):
        try:
            written = json.loads(written)
        except (ValueError, RecursionError) as error:
            raise _NotUnderstood(f"has a call that is not JSON ({error}).") from None
    return list(written) if isinstance(written, list) else [written]


def _standard_call(written: object) -> Message:
    """Return a call with its arguments under the name `arguments`."""
    outer = written if isinstance(written, dict) else {}
    function = outer.get("function") or outer
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise _NotUnderstood("has a tool call with no name.")
    given = {name: value for name, value in (outer | function).items() if value is not None}
    unknown = [name for name in function if name in given and name not in _CALL_FIELDS]
    if unknown:
        raise _NotUnderstood(
            f'has a call with the field {unknown[0]!r}. A call has a "name", and an object as '
            '"arguments".'
        )
    arguments = [given[name] for name in _ARGUMENT_FIELDS if name in given]
    if len(arguments) > 1:
        raise _NotUnderstood(f"gives the arguments of {function['name']} twice.")
    return {
        "id": outer.get("id"),
        "function": {"name": function["name"], "arguments": arguments[0] if arguments else None},
    }


def _split_blocks(content: object, kind: str) -> tuple[list[Message], Any]:
    """Return the content's blocks of one type, and the content without them."""
    if not isinstance(content, list):
        return [], content
    blocks = [part for part in content if isinstance(part, dict) and part.get("type") == kind]
    if not blocks:
        return [], content
    others = [part for part in content if part not in blocks]
    return blocks, others or None


def _result_of_block(block: Message) -> Message:
    content = block.get("content")
    if isinstance(content, list) and not all(map(is_text_part, content)):
        raise _NotUnderstood("has a tool's result that is not text.")
    return {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content}


def _tagged_results(content: str, fields: Message) -> list[Message]:
    results, rest = _split_tags(content, "tool_response")
    if rest:
        raise _NotUnderstood("has text outside its <tool_response> tags.")
    if len(results) == 1:
        return [fields | {"role": "tool", "content": results[0]}]
    return [{"role": "tool", "content": result} for result in results]


def _split_tags(text: str, tag: str) -> tuple[list[str], str]:
    """Return what stands inside each pair of these tags, and the text outside them."""
    outside, *pieces = text.split(f"<{tag}>")
    inside = []
    for piece in pieces:
        within, closer, after = piece.partition(f"</{tag}>")
        if not closer:
            raise _NotUnderstood(f"has a <{tag}> that is not closed.")
        inside.append(within.strip())
        outside += after
    return inside, outside.strip()
