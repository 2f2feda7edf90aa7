"""Telling whether a table's cell holds a chat, and reading it."""

import ast
import json
import re

from guessgym.calls import Message, calls_of, read_chat
from guessgym.data.chats.dialects import in_openai_form
from guessgym.errors import InputError
from guessgym.task import Messages

_STRUCTURE_START = re.compile(r"""\s*(\[\s*)?\{\s*["']|\s*\[\s*\]\s*$""")
_CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt)["']""")
_SAID_FIELDS = {"content", "parts", "function_call"}
_TEACHING_FIELDS = ("weight", "reasoning_content")


def structure_in(cell: object) -> object:
    """Return the objects that a text spells as JSON or as Python prints them, or else the cell."""
    if not isinstance(cell, str) or not _STRUCTURE_START.match(cell):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(cell.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell


def messages_in(cell: object, where: str) -> list[object] | None:
    """Return the cell's messages as they are written, or None if it holds text or other data."""
    value = structure_in(cell)
    if isinstance(value, str):
        if _CHAT_START.match(value) or (_STRUCTURE_START.match(value) and _SPEAKER.search(value)):
            raise InputError(f"{where}: the chat is broken JSON ({_json_error(value)}).")
        return None
    entries = value if isinstance(value, list) else [value]
    return entries if any(map(_is_message, entries)) else None


def read_written_chat(
    written: object, where: str, has_tools: bool, is_taught: bool = True
) -> Messages:
    """Read a chat in any of the known formats.

    An assistant's message may have `reasoning_content`, and has a `weight` of 0 if it is context.
    """
    is_chat = isinstance(written, list) and all(isinstance(each, dict) for each in written)
    if not (isinstance(written, list) and written and is_chat):
        raise InputError(f"{where}: a chat must be a list of messages, each with a role.")
    translated = in_openai_form(written, where, has_tools, is_taught)
    if is_taught:
        translated = _with_announcements_joined(translated)
    chat = read_chat(translated, where)
    for message, source in zip(chat, translated, strict=True):
        if message["role"] == "assistant":
            message.update({name: source[name] for name in _TEACHING_FIELDS if name in source})
        if is_taught and message["role"] == "user" and not message["content"].strip():
            raise InputError(f"{where}: a message of the user has no text.")
    _check_unicode(chat, where)
    return chat


def as_context(messages: Messages) -> Messages:
    """Return the messages as a prompt shows them, which is without weights and reasoning."""
    return [
        {name: value for name, value in message.items() if name not in _TEACHING_FIELDS}
        for message in messages
    ]


def _is_message(entry: object) -> bool:
    """Tell a message from a record that happens to have a `role`, such as a person's."""
    if not isinstance(entry, dict):
        return False
    if "tool_calls" in entry or entry.get("role") == "assistant":
        return True
    if "role" in entry:
        return not _SAID_FIELDS.isdisjoint(entry)
    return "value" in entry and entry.get("from") in ("system", "human", "user", "gpt", "assistant")


def _json_error(text: str) -> object:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return error
    return None


def _with_announcements_joined(chat: list[Message]) -> list[Message]:
    """Join a text to the calls that follow it at once, since a model writes them as one turn."""
    joined: list[Message] = []
    for message in chat:
        if joined and _announces(joined[-1], message):
            text = joined.pop()
            message = text | message | {"content": text["content"]}
        joined.append(message)
    return joined


def _announces(first: Message, second: Message) -> bool:
    is_text = first["role"] == "assistant" and not calls_of(first)
    is_only_calls = bool(calls_of(second)) and not second["content"]
    return is_text and is_only_calls and first.get("weight") == second.get("weight")


def _check_unicode(chat: Messages, where: str) -> None:
    try:
        json.dumps(chat, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise InputError(f"{where}: the chat holds half of a Unicode character.") from None
