"""A person's chat with a job's model, which remembers what was said and done."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from guessgym.calls import calls_of, shown
from guessgym.errors import InputError
from guessgym.jobs.game import tools_named
from guessgym.task import Messages
from guessgym.tools.classes import ClassTools
from guessgym.tools.protocol import EpisodeTools
from guessgym.tools.toolbox import Toolbox
from guessgym_train.demo.events import collecting_warnings
from guessgym_train.demo.markup import Bubble
from guessgym_train.predict.agent import Agent
from guessgym_train.runs.card import Card
from guessgym_train.runs.prompts import filled

_FAILED = "Error: "  # The result of a call that failed begins with this.


@dataclass
class Chat:
    """What one visitor has said and been told."""

    messages: Messages = field(default_factory=list)  # What the model remembers.
    bubbles: list[Bubble] = field(default_factory=list)  # What the page shows.
    own_tools: EpisodeTools | None = None  # The chat's instance, if the tools are a class.


class _ClassForChats:
    """A class of tools with one instance for each chat, where an agent makes one for each reply."""

    def __init__(self, environment_class: ClassTools) -> None:
        self._class = environment_class
        self.schemas = self._class.schemas
        self.chat = Chat()  # The one that is being answered.

    def start_episode(self, row: Mapping[str, object]) -> EpisodeTools:
        """Return the chat's instance. What its `reset` says is added to the first message only."""
        if self.chat.own_tools:
            return self.chat.own_tools._replace(observation="")
        self.chat.own_tools = self._class.start_episode(row)
        return self.chat.own_tools

    def close(self) -> None:
        """Do nothing, since the instances go with their chats."""


class Assistant:
    """A job's model with its tools. It answers one chat at a time."""

    def __init__(self, run: str, card: Card, tool_names: str | None, device: str | None) -> None:
        tools = tools_named(tool_names)
        self._toolbox = Toolbox(tools)
        self._card = card
        self.runs_tools = bool(tools) and self._toolbox.can_run

        self._class: _ClassForChats | None = None
        if self._toolbox.environment_class:
            self._class = _ClassForChats(self._toolbox.environment_class)
            tools = [self._class if isinstance(tool, type) else tool for tool in tools]
        self._agent = Agent.load(run, tools, device)

    def answer(self, chat: Chat, text: str) -> None:
        """Add a person's message to the chat, with all that the model then says and does."""
        chat.bubbles.append(Bubble("given", "You", text))
        if self._class:
            self._class.chat = chat
        try:
            with collecting_warnings() as warned:
                whole = self._continued(self._with_question(chat.messages, text))
        except InputError as error:
            chat.bubbles.append(Bubble("problem", "No reply", str(error)))
            return

        questions = [place for place, message in enumerate(whole) if message["role"] == "user"]
        new = whole[questions[-1] + 1 :]
        chat.bubbles += _bubbles(new, self.runs_tools)
        reason = self._why_no_reply(new)
        if reason:
            # A loop of failed calls in its memory would only lead the model into another.
            told = f"{reason} The model will not remember this question."
            chat.bubbles.append(Bubble("problem", "No reply", told))
            return
        chat.messages = whole
        for warning in warned:
            chat.bubbles.append(Bubble("problem", "Note", warning.replace("Prompt 1", "The reply")))

    def close(self) -> None:
        """Stop the tools' servers."""
        self._toolbox.close()

    def _with_question(self, messages: Messages, text: str) -> Messages:
        if not messages and self._card.prompt:
            return filled(self._card.prompt, text)
        return [*messages, {"role": "user", "content": text}]

    def _continued(self, messages: Messages) -> Messages:
        if self.runs_tools:
            return self._agent.transcript(messages)
        return [*messages, self._agent.message(messages)]

    def _why_no_reply(self, new: Messages) -> str:
        """Say why the new messages do not end in a reply. It is empty if they do."""
        last = new[-1] if new else None
        if last is None or last["role"] != "assistant":
            return "The chat has grown too long for the model. Start a new one."
        if not calls_of(last):
            return "" if shown(last).strip() else "The model's reply was empty."
        if not self.runs_tools:
            return ""

        reason = f"The model was still calling tools after its {self._card.max_turns} turns."
        results = [message for message in new if message["role"] == "tool"]
        if results and results[-1]["content"].startswith(_FAILED):
            reason += f" The tool {results[-1]['name']} failed: it may lack what you asked for."
        return reason


def _bubbles(new: Messages, runs_tools: bool) -> list[Bubble]:
    """Show the model's words, and each of its calls together with the result."""
    bubbles = []
    for place, message in enumerate(new):
        if message["role"] != "assistant":
            continue
        if (message["content"] or "").strip():
            bubbles.append(Bubble("reply", "Model", message["content"]))
        results = iter(new[place + 1 :])  # They follow their calls, in the same order.
        for call in calls_of(message):
            written = shown({"content": "", "tool_calls": [call]})
            result = next(results, None)
            if result:
                bubbles.append(Bubble("call", "Tool call", written, _in_words(result["content"])))
            elif not runs_tools:
                bubbles.append(Bubble("call", "Tool call", written, "It was not run."))
    return _without_repeats(bubbles)


def _in_words(result: str) -> str:
    if result.startswith(_FAILED):
        return f"The tool failed ({result.removeprefix(_FAILED)})."
    return f"Result: {result}"


def _without_repeats(bubbles: Sequence[Bubble]) -> list[Bubble]:
    """Show a call that the model made over and over once, with its count."""
    distinct = []
    for bubble, repeats in groupby(bubbles):
        count = len(list(repeats))
        speaker = bubble.speaker if count == 1 else f"{bubble.speaker}, {count} times"
        distinct.append(bubble._replace(speaker=speaker))
    return distinct
