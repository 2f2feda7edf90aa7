"""Tool calls as messages in OpenAI's form. A broken call's arguments are no JSON object."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from guessgym.errors import InputError
from guessgym.task import Messages, text_of

Message = dict[str, Any]
UNKNOWN_TOOL = "unknown"  # the name of a call that could not be read
_ROLES = ("system", "developer", "user", "assistant", "tool")


def tool_call(place: int, number: int, name: Any, arguments: Any) -> Message:
    """The `number`th of the message at `place`. Mistral wants ids of nine letters and digits."""
    if not isinstance(arguments, str):
        arguments = json.dumps(
            {} if arguments is None else arguments, ensure_ascii=False, default=str
        )
    function = {"name": str(name or UNKNOWN_TOOL), "arguments": arguments.strip() or "{}"}
    return {"id": f"c{place:05d}{number:03d}", "type": "function", "function": function}


def broken_call(place: int, number: int, said: str, name: Any = None) -> Message:
    return tool_call(place, number, name, f"unreadable: {said}")


def tool_result(call: Message, content: str) -> Message:
    name = call["function"]["name"]
    return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}


def calls_of(message: Mapping[str, Any]) -> list[Message]:
    return list(message.get("tool_calls") or ())


def arguments_of(call: Message) -> dict[str, Any] | None:
    try:
        arguments = json.loads(call["function"]["arguments"])
    except (ValueError, RecursionError):
        return None
    return arguments if isinstance(arguments, dict) else None


def with_objects(message: Message) -> Message:
    """As TRL and chat templates take it: `arguments` is an object."""
    calls = [
        call | {"function": call["function"] | {"arguments": arguments_of(call) or {}}}
        for call in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message


def for_request(message: Message) -> Message:
    """A server would refuse its own broken call."""
    calls = [
        call if arguments_of(call) else call | {"function": call["function"] | {"arguments": "{}"}}
        for call in calls_of(message)
    ]
    return message | {"tool_calls": calls} if calls else message


def shown(message: Mapping[str, Any]) -> str:
    """A message's text and its calls, for people."""
    lines = [text_of(message["content"] or "")]
    for call in calls_of(message):
        given, function = arguments_of(call), call["function"]
        pairs = (f"{n}={json.dumps(v, ensure_ascii=False)}" for n, v in (given or {}).items())
        lines.append(
            f"{function['name']}({function['arguments'] if given is None else ', '.join(pairs)})"
        )
    return "\n".join(filter(None, lines))


def read_chat(messages: Any, where: str) -> Messages:
    """A chat as people write it: ids are optional, and `arguments` is an object, text or empty."""
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise InputError(f"{where}: a chat must be a list of messages, each with a role.")
    chat: Messages = []
    unanswered: list[Message] = []
    for place, given in enumerate(messages):
        role, content = str(given.get("role")).strip().lower(), given.get("content")
        if role not in _ROLES:
            raise InputError(
                f"{where}: the role {given.get('role')!r} is none of {', '.join(_ROLES)}."
            )
        message: Message = {"role": role, "content": _content(content)}
        if role == "tool":
            if not unanswered:
                raise InputError(f"{where}: message {place + 1} is a tool's answer to no call.")
            own = [c for c in unanswered if c["id"] == given.get("tool_call_id")]
            own += [c for c in unanswered if c["function"]["name"] == given.get("name")]
            unanswered.remove(call := (own or unanswered)[0])
            message = tool_result(call, message["content"])
        elif unanswered := list(_calls(calls_of(given), place, where)):
            message["tool_calls"] = list(unanswered)
        chat.append(message)
    return chat


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _content(content: Any) -> str:
    parts = isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)
    return "" if content is None else text_of(content) if parts and content else as_text(content)


def _calls(given: list[Any], place: int, where: str) -> Iterable[Message]:
    for number, each in enumerate(given):
        function = (each.get("function") or each) if isinstance(each, dict) else {}
        if not isinstance(function, dict) or not function.get("name"):
            raise InputError(f"{where}: a tool call has no name.")
        if isinstance(arguments := function.get("arguments"), dict):  # Parquet pads it with None
            arguments = {name: value for name, value in arguments.items() if value is not None}
        call = tool_call(place, number, function["name"], arguments)
        yield call | {"id": each.get("id") or call["id"]}
