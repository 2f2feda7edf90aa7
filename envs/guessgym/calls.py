"""Tool calls as messages in OpenAI's form.

A call's `arguments` are JSON text. A call is broken if that text is not a JSON object.
"""

import json
from collections.abc import Mapping
from typing import Any

from guessgym.errors import InputError
from guessgym.task import Messages, text_of

Message = dict[str, Any]
UNKNOWN_TOOL = "unknown"  # the name of a call that could not be read
_ROLES = ("system", "developer", "user", "assistant", "tool")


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
    calls = [_with_arguments(call, arguments_of(call) or {}) for call in calls_of(message)]
    return message | {"tool_calls": calls} if calls else message


def for_request(message: Message) -> Message:
    """Return the message with no arguments in its broken calls, which a server would refuse."""
    calls = [
        call if arguments_of(call) else _with_arguments(call, "{}") for call in calls_of(message)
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


def read_chat(messages: object, where: str) -> Messages:
    """Read a chat as people write it: ids are optional, and `arguments` may be an object."""
    is_chat = isinstance(messages, list) and all(isinstance(each, dict) for each in messages)
    if not (isinstance(messages, list) and messages and is_chat):
        raise InputError(f"{where}: a chat must be a list of messages, each with a role.")
    chat: Messages = []
    unanswered: list[Message] = []
    for place, written in enumerate(messages):
        role = _read_role(written, where)
        content = _read_content(written.get("content"))
        if role == "tool":
            if not unanswered:
                raise InputError(f"{where}: message {place + 1} is a tool's answer to no call.")
            call = _answered_call(written, unanswered)
            unanswered.remove(call)
            chat.append(tool_result(call, content))
            continue
        message: Message = {"role": role, "content": content}
        unanswered = [
            _read_call(call, place, number, where) for number, call in enumerate(calls_of(written))
        ]
        if unanswered:
            message["tool_calls"] = list(unanswered)
        chat.append(message)
    return chat


def _with_arguments(call: Message, arguments: object) -> Message:
    return call | {"function": call["function"] | {"arguments": arguments}}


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


def _read_content(content: object) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and content and all(map(_is_content_part, content)):
        return text_of(content)
    return as_text(content)


def _is_content_part(part: object) -> bool:
    return isinstance(part, dict) and "type" in part


def _answered_call(result: Message, unanswered: list[Message]) -> Message:
    """Return the call with the result's id, or else with its name, or else the first."""
    same_id = [call for call in unanswered if call["id"] == result.get("tool_call_id")]
    same_name = [call for call in unanswered if call["function"]["name"] == result.get("name")]
    return (same_id or same_name or unanswered)[0]


def _read_call(written: object, place: int, number: int, where: str) -> Message:
    fields = written if isinstance(written, dict) else {}
    function = fields.get("function") or fields
    if not isinstance(function, dict) or not function.get("name"):
        raise InputError(f"{where}: a tool call has no name.")
    arguments = function.get("arguments")
    if isinstance(arguments, dict):
        # Parquet gives every call the arguments of all the others, as None.
        arguments = {name: value for name, value in arguments.items() if value is not None}
    call = tool_call(place, number, function["name"], arguments)
    return call | {"id": fields.get("id") or call["id"]}
