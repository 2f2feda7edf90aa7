"""Reading the prompt, chat, answer and tools of one row, for a job's table and for demos alike."""

from collections.abc import Sequence
from functools import cached_property

from guessgym.calls import as_text
from guessgym.data.chats.cells import as_context, messages_in, read_written_chat, structure_in
from guessgym.data.tables import Row
from guessgym.errors import InputError
from guessgym.task import Messages
from guessgym.tools.fitting import Schema, with_fitted_calls, without_padding
from guessgym.tools.protocol import name_of
from guessgym.tools.schemas import listed_schemas
from guessgym.types import ToolSchema

CHAT_COLUMNS = ("messages", "conversations")
PROMPT_COLUMNS = ("prompt", "question")


class WrittenRow:
    """A row of a table, whose parts are read strictly when they are asked for."""

    def __init__(self, row: Row, job_tools: Sequence[ToolSchema]) -> None:
        """Take a row, and the tools that it has unless it lists its own."""
        self.row = row
        self.where = row.where
        self._job_tools = job_tools
        # Parquet and the hub, which alone can name classes, pad each object with others' keys.
        self._is_padded = row.class_names is not None

    @property
    def has_chat(self) -> bool:
        """Return whether the row has a whole chat."""
        return bool(self.row.value(*CHAT_COLUMNS))

    @property
    def system(self) -> str:
        """Return the text of the `system` column, which may be empty."""
        cell = self.row.value("system")
        if isinstance(cell, list):
            [message] = read_written_chat([{"role": "system", "content": cell}], self.where, False)
            return str(message["content"])
        return self.row.text("system")

    @cached_property
    def own_tools(self) -> list[ToolSchema]:
        """Return the schemas in the row's `tools`, or in OpenAI's older `functions`."""
        listed = structure_in(self.row.value("tools") or self.row.value("functions"))
        if isinstance(listed, dict):
            listed = [listed]
        if isinstance(listed, list) and any(isinstance(each, dict) for each in listed):
            if self._is_padded:
                listed = [without_padding(each, {}, is_padded=True) for each in listed]
            return listed_schemas(listed, self.where)
        is_broken_json = isinstance(listed, str) and listed.lstrip("[ \n").startswith("{")
        if listed and (self.has_chat or is_broken_json):
            raise InputError(f"{self.where}: 'tools' must be a list of schemas in OpenAI's form.")
        return []  # Beside a plain prompt, a column of that name may be about anything.

    @property
    def tools(self) -> Sequence[ToolSchema]:
        """Return the tools that an episode of this row has."""
        return self.own_tools or self._job_tools

    def chat(self) -> Messages:
        """Return the row's whole chat."""
        cell = self.row.value(*CHAT_COLUMNS)
        return self._taught(messages_in(cell, self.where) or structure_in(cell))

    def prompt(self, columns: Sequence[str]) -> tuple[Messages, bool]:
        """Return the prompt in the first of these columns, and whether it is written as a chat."""
        cell = self.row.value(*columns)
        written = messages_in(cell, self.where)
        if not written and not isinstance(cell, list | dict):
            return [{"role": "user", "content": self.row.required(*columns)}], False
        chat = read_written_chat(written or cell, self.where, bool(self.tools), is_taught=False)
        fitted = [
            with_fitted_calls(message, self.tools, self._is_padded, reorders=False)
            for message in as_context(chat)
        ]
        return fitted, True

    def completion(self, cell: object, schema: Schema | None) -> Messages:
        """Return an answer as messages. It may be written as such, as calls, as JSON or as text."""
        written = messages_in(cell, self.where)
        if written:
            return self._taught([_as_the_assistants(message) for message in written])
        if self._is_calls(structure_in(cell)):
            return self._taught([{"role": "assistant", "tool_calls": structure_in(cell)}])
        text = as_text(without_padding(cell, schema or {}, self._is_padded))
        if not self.tools:  # Most answers take this way, which is much quicker.
            return [{"role": "assistant", "content": text}]
        return self._taught([{"role": "assistant", "content": text}])

    def _taught(self, written: object) -> Messages:
        chat = read_written_chat(written, self.where, bool(self.tools))
        return [with_fitted_calls(message, self.tools, self._is_padded) for message in chat]

    def _is_calls(self, value: object) -> bool:
        """Tell whether an answer is a call or a list of calls, and not some other JSON."""
        names = [name_of(tool) for tool in self.tools]
        entries = value if isinstance(value, list) else [value]
        return bool(names) and any(_is_call(entry, names) for entry in entries)


def _is_call(entry: object, tool_names: Sequence[str]) -> bool:
    if not isinstance(entry, dict):
        return False
    if isinstance(entry.get("function"), dict):
        return True
    if "name" not in entry:
        return False
    return "arguments" in entry or entry["name"] in tool_names or list(entry) == ["name"]


def _as_the_assistants(message: object) -> object:
    """Give a message that has only calls the role that it implies."""
    if isinstance(message, dict) and "tool_calls" in message:
        return {"role": "assistant"} | message
    return message
