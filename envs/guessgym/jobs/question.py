"""What a job knows of each of its examples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from guessgym.calls import Message
from guessgym.data.copies import SYSTEM_ROLES
from guessgym.task import Messages
from guessgym.types import ToolSchema


class Question(NamedTuple):
    """The `data` of a job's example."""

    messages: Messages
    is_chat: bool  # If so, rewards get messages and not texts.
    columns: dict[str, Any]  # They are as the file spells and types them.
    system: str = ""  # The row's `system` column.
    tools: Sequence[ToolSchema] = ()  # The row's own, which replace the job's.
    completion: Sequence[Message] = ()  # The row's answer, as what follows the prompt.
    is_from_chat: bool = False  # The completion is part of a whole chat.

    @property
    def prompt(self) -> Messages:
        """Return the messages, after the row's `system` column."""
        return with_system_message(self.messages, self.system)


def system_message_of(chat: Messages) -> str | None:
    """Return the text of the system message that the chat begins with, if it has one."""
    return chat[0]["content"] if chat[0]["role"] in SYSTEM_ROLES else None


def with_system_message(chat: Messages, text: str | None) -> Messages:
    """Put a system message before the chat, unless the chat has its own or `text` is empty."""
    if not text or system_message_of(chat) is not None:
        return chat
    return [{"role": "system", "content": text}, *chat]
