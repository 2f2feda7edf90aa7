"""Read the model's reply out of a successful response."""

import json
import re
from collections.abc import Callable
from typing import Any

from guessgym.calls import Message, broken_call, calls_of, tool_call
from guessgym.clients.chat import CallError, Completion

# An object of a response. Servers differ in its fields, so their types are not known.
JsonObject = dict[str, Any]

_REASONING_PARTS = ("thinking", "reasoning")
_CUT_OFF = ("length", "model_length", "model_context_window_exceeded")
# Gemini and Anthropic have reasons of their own, which gateways may pass on.
_FILTERED = re.compile(
    "content_filter|refusal|safety|prohibited_content|recitation|blocklist|spii", re.IGNORECASE
)


def read_choice(choice: JsonObject, place: int, hide_key: Callable[[str], str]) -> Completion:
    """Return the reply in `choice`, which will be the message at index `place` of its chat."""
    finish_reason = choice.get("finish_reason")
    filtered = _FILTERED.search(f"{finish_reason} {choice.get('native_finish_reason')}")
    if filtered and not choice.get("message"):
        return Completion("", refused=True)

    message = choice["message"]
    parts = _content_parts(message)
    reasoning = hide_key(_reasoning(message, parts))
    if filtered or any(part.get("refusal") for part in (message, *parts)):
        return Completion("", reasoning, refused=True)

    texts = [_text(part) for part in parts if part.get("type") not in _REASONING_PARTS]
    content = hide_key("".join(texts))
    cut_off = finish_reason in _CUT_OFF
    # A model that spent its tokens on reasoning has answered, though badly.
    answered = content.strip() or reasoning.strip() or cut_off or calls_of(message)
    if finish_reason == "error" or not answered:
        raise CallError(f"an empty or broken reply (finish_reason {finish_reason!s:.40})")
    if not calls_of(message):
        return Completion(content, reasoning, cut_off)

    # Some services need their own fields back, such as a signature of the reasoning.
    fields = {name: value for name, value in message.items() if value and name != "content"}
    fields["tool_calls"] = _tool_calls(message, place, cut_off)
    calling = json.loads(hide_key(json.dumps(fields)))
    return Completion(content, reasoning, cut_off, calling=calling)


def _content_parts(message: JsonObject) -> list[JsonObject]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"text": content}]
    return content


def _reasoning(message: JsonObject, parts: list[JsonObject]) -> str:
    """Return the reasoning, which servers put in one of two fields or among the content's parts."""
    in_parts = "".join(_text(part) for part in parts if part.get("type") in _REASONING_PARTS)
    return message.get("reasoning_content") or message.get("reasoning") or in_parts


def _text(part: JsonObject) -> str:
    """Return a content part's text. That of a thinking part may be a list of further parts."""
    inner = part.get("text") or part.get("thinking") or part.get("reasoning") or ""
    if isinstance(inner, str):
        return inner
    return "".join(map(_text, inner))


def _tool_calls(message: JsonObject, place: int, cut_off: bool) -> list[Message]:
    """Return the calls in our form, with their own ids and any fields that the server added."""
    calls = calls_of(message)
    result = []
    for number, call in enumerate(calls):
        name = call["function"].get("name")
        arguments = call["function"].get("arguments")
        if cut_off and number == len(calls) - 1:
            # A server may close the brackets of a call that the model did not finish.
            ours = broken_call(place, number, arguments, name)
        else:
            ours = tool_call(place, number, name, arguments)
        result.append({**call, **ours, "id": call.get("id") or ours["id"]})
    return result
