"""Tool calls as messages in OpenAI's form.

A call's `arguments` are JSON text. A call is broken if that text is not a JSON object.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from guessgym.errors import InputError
from guessgym.task import Messages, text_of

Message = dict[str, Any]
UNKNOWN_TOOL = "unknown"  # the name of a call that could not be read
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OWN_ID = re.compile(r"c\d{8}")  # as `tool_call` makes them
_TEXT_PARTS = ("text", "input_text", "output_text")
_BESIDE_A_TEXT = ("type", "cache_control", "annotations", "citations")


def tool_call(place: int, number: int, name: object, arguments: object) -> Message:
    """Make the `number`th call of the message at `place` in its chat."""
    text = "" if arguments is None else as_text(arguments).strip()
    return {
        "id": f"c{place:05d}{number:03d}",  # Mistral wants nine letters and digits
        "type": "function",
        "function": {"name": str(name or UNKNOWN_TOOL), "arguments": text or "{}"},
    }


def broken_call(place: int, number: int, said: str, name: object = None) -> Message:
    """Make a call that stands for text which could not be read as one."""
    return tool_call(place, number, name, f"unreadable: {said}")


def tool_result(call: Message, content: str) -> Message:
    """Make the message that answers a call."""
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}


def calls_of(message: Mapping[str, Any]) -> list[Message]:
    """Return a message's calls, which may be none."""
    return list(message.get("tool_calls") or ())


def arguments_of(call: Message) -> dict[str, Any] | None:
    """Return a call's arguments, or None if the call is broken."""
    try:
        arguments = json.loads(call["function"]["arguments"])
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def with_objects(message: Message) -> Message:
    """Return the message as TRL and chat templates take it, with objects as `arguments`."""
    calls = [with_arguments(call, arguments_of(call) or {}) for call in calls_of(message)]
    return message | {"tool_calls": calls} if calls else message


def for_request(message: Message) -> Message:
    """Return the message with no arguments in its broken calls, which a server would refuse."""
    calls = [
        call if arguments_of(call) else with_arguments(call, "{}") for call in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message


def shown(message: Mapping[str, Any]) -> str:
    """Write a message's text and its calls for people to read, each call on a line."""
    text = text_of(message["content"] or "")
    lines = [text] if text else []
    lines += [_shown_call(call) for call in calls_of(message)]
    return "\n".join(lines)


def as_text(value: object) -> str:
    """Return text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)


def with_arguments(call: Message, arguments: object) -> Message:
    """Return the call with other arguments."""
    return call | {"function": call["function"] | {"arguments": arguments}}


def read_chat(messages: object, where: str) -> Messages:
    """Read a chat in OpenAI's form, where ids are optional and `arguments` may be an object.

    Each turn's results are put in the order of its calls, since many templates show no ids.
    """
    is_chat = isinstance(messages, list) and all(isinstance(each, dict) for each in messages)
    if not (isinstance(messages, list) and messages and is_chat):
        raise InputError(f"{where}: a chat must be a list of messages, each with a role.")
    chat: Messages = []
    calls: list[Message] = []  # of the latest turn
    results: dict[int, Message] = {}  # by the number of the call
    for place, written in enumerate(messages):
        role = _read_role(written, where)
        content = _read_content(written, role, f"{where}: message {place + 1}")
        if role == "tool":
            number = _answered_call(written, calls, results.keys())
            if number is None:
                raise InputError(f"{where}: message {place + 1} is a tool's answer to no call.")
            results[number] = tool_result(calls[number], content)
            continue
        chat += [results[number] for number in sorted(results)]
        results = {}
        calls = [
            _read_call(call, place, number, where) for number, call in enumerate(calls_of(written))
        ]
        message: Message = {"role": role, "content": content}
        chat.append(message | {"tool_calls": calls} if calls else message)
    return chat + [results[number] for number in sorted(results)]


def is_text_part(part: object) -> bool:
    """Tell whether a part of a message's content is a text, and nothing more."""
    if not isinstance(part, dict) or part.get("type") not in _TEXT_PARTS:
        return False
    said = [name for name in part if part[name] is not None and name not in _BESIDE_A_TEXT]
    return said in (["text"], ["value"]) and isinstance(part[said[0]], str)


def _shown_call(call: Message) -> str:
    name = call["function"]["name"]
    arguments = arguments_of(call)
    if arguments is None:
        return f"{name}({call['function']['arguments']})"
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items()]
    return f"{name}({', '.join(pairs)})"


def _read_role(message: Message, where: str) -> str:
    written = message.get("role")
    role = str(written).strip().lower()
    if role not in _ROLES:
        raise InputError(f"{where}: the role {written!r} is none of {', '.join(_ROLES)}.")
    return role


def _read_content(message: Message, role: str, where: str) -> str:
    """Return a message's text. Other data becomes JSON, and a part that is not text is refused."""
    if message.get("function_call"):
        raise InputError(f'{where} has a "function_call". Write it in "tool_calls".')
    content = message.get("content")
    if content is None:
        return ""
    if not isinstance(content, list) or not content:
        return as_text(content)
    if all(map(is_text_part, content)):
        return "".join(part.get("text") or part.get("value") or "" for part in content)
    typed = [part for part in content if isinstance(part, dict) and "type" in part]
    if typed and role != "tool":
        other = next((part for part in typed if not is_text_part(part)), typed[0])
        raise InputError(
            f"{where} has a part of the type {other['type']!r} that cannot be read. "
            'Only parts such as {"type": "text", "text": "Hi"} can.'
        )
    return as_text(content)


def _answered_call(result: Message, calls: list[Message], answered: Collection[int]) -> int | None:
    """Return the number of the open call with the result's id, or else its name, or the first."""
    waiting = [number for number in range(len(calls)) if number not in answered]
    result_id = str(result.get("tool_call_id") or "")
    same_id = [number for number in waiting if calls[number]["id"] == result_id]
    name = result.get("name")
    same_name = [number for number in waiting if calls[number]["function"]["name"] == name]
    names_another_id = result_id and not same_id
    if names_another_id and len(calls) > 1 and not _OWN_ID.fullmatch(calls[0]["id"]):
        return None  # A guess could give one call the result of another.
    return next(iter(same_id or same_name or waiting), None)


def _read_call(written: object, place: int, number: int, where: str) -> Message:
    fields = written if isinstance(written, dict) else {}
    function = fields.get("function") or fields
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f"{where}: a tool call has no name.")
    others = [name for name in function if name not in ("id", "type", "index", "name")]
    if others and "arguments" not in others:
        raise InputError(f'{where}: a tool call has {others[0]!r}, but no "arguments".')
    call = tool_call(place, number, function["name"], function.get("arguments"))
    return call | {"id": str(fields.get("id") or call["id"])}
