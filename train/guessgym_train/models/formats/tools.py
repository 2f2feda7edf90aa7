"""How a local model calls tools: in its template's own format, or else in a plain one of ours."""

from collections.abc import Sequence
from contextlib import suppress

from trl.chat_template_utils import add_response_schema

from guessgym.calls import Message, broken_call, calls_of, tool_call
from guessgym.errors import InputError, warn
from guessgym.task import Messages
from guessgym_train.models.formats import probes
from guessgym_train.models.formats.additions import (
    add_plain_calls,
    add_short_listing,
    wrap_plain_calls,
)
from guessgym_train.models.formats.learning import learn_call_syntax
from guessgym_train.models.formats.reasoning import Reasoned, ReasoningFormat
from guessgym_train.models.formats.serving import misread_by_ollama, response_template
from guessgym_train.models.formats.syntax import CallSyntax
from guessgym_train.models.formats.template import QUESTION, TAG, ChatTemplate, Tools


class ToolFormat:
    """Writes and reads one model's calls. Making it gives the tokenizer what it lacks for tools."""

    def __init__(
        self, template: ChatTemplate, reasoning: ReasoningFormat, stops: Sequence[str]
    ) -> None:
        self._template = template
        self._reasoning = reasoning
        self._stops = stops
        tokenizer = template.tokenizer

        own_syntax = self._learned_syntax()
        if own_syntax and not tokenizer.response_template:
            with suppress(ValueError):  # TRL knows a template only by its exact text
                add_response_schema(tokenizer)
        if not own_syntax:
            if probes.FIRST_TOOL in self._calls_alone(probes.calling({})):
                warn("This model's own way to write calls can't be read, so it gets a plain one.")
            add_plain_calls(tokenizer)
            tokenizer.response_template = None
        if not own_syntax or not self._prompt_shows(probes.DESCRIPTION):
            add_short_listing(tokenizer, template.takes_system)

        self._is_new = not own_syntax  # No model has learned it yet.
        self.syntax = own_syntax or self._added_syntax()
        if not tokenizer.response_template:
            tokenizer.response_template = response_template(self.syntax, reasoning, stops)

    def suit(self, tools: Tools) -> None:
        """Make a new plain format longer, if Ollama would lose these tools' calls in the short one.

        Call this before any prompt or reply is encoded.
        """
        if self._is_new and misread_by_ollama(self.syntax, tools):
            tokenizer = self._template.tokenizer
            wrap_plain_calls(tokenizer)
            self.syntax = self._added_syntax()
            tokenizer.response_template = response_template(
                self.syntax, self._reasoning, self._stops
            )

    def list_briefly(self) -> None:
        """Show each tool as one line, if the template now shows its whole schema."""
        if self._prompt_shows(probes.ARGUMENT_DESCRIPTION):
            add_short_listing(self._template.tokenizer, self._template.takes_system)

    def read(self, answer: str, tools: Tools, place: int) -> tuple[str, list[Message]]:
        """Return the text beside the calls, and the calls of the message at `place` in its chat."""
        beside, found = self.syntax.read(answer, tools)
        calls = []
        for number, call in enumerate(found):
            if isinstance(call, str):
                calls.append(broken_call(place, number, call))
            else:
                calls.append(tool_call(place, number, call.name, call.arguments))
        return beside, calls

    def write(self, message: Message) -> Reasoned:
        """Return a message with calls as the model would write it, without a stop token.

        The reasoning is the empty one that some templates put before every reply, or else None.
        """
        first, *others = self.one_call_each([message])
        reasoning, answer = self._rendered(first)
        answers = [answer, *(self._rendered(other).answer for other in others)]
        return Reasoned(reasoning, "\n".join(filter(None, answers)))

    def one_call_each(self, messages: Messages) -> Messages:
        """Give each call a turn of its own and then its result, if the template needs that."""
        if self.syntax.between is not None:
            return messages
        chat: Messages = []
        waiting: Messages = []  # messages with one call each, whose results are yet to come
        for message in messages:
            if message["role"] == "tool" and waiting:
                chat += [waiting.pop(_place_of_call(waiting, message)), message]
                continue
            chat += waiting
            waiting = _split_by_call(message)
            if not waiting:
                chat.append(message)
        return chat + waiting

    def _prompt_shows(self, word: str) -> bool:
        return word in self._template.probe([QUESTION], probes.TOOLS, prompting=True)

    def _added_syntax(self) -> CallSyntax:
        syntax = self._learned_syntax()
        if not syntax:
            raise InputError("The model's chat template cannot show tool calls.")
        return syntax

    def _learned_syntax(self) -> CallSyntax | None:
        """Return the syntax of the template's calls, if it shows calls and their results."""
        worked_chat = [QUESTION, *probes.answered(probes.calling({}))]
        if probes.RESULT not in self._template.probe(worked_chat, probes.TOOLS, prompting=True):
            return None
        return learn_call_syntax(self._calls_alone)

    def _calls_alone(self, message: Message) -> str:
        """Return the text of a message with only calls, less the frame of its empty answer."""
        text = self._rendered(message).answer or ""
        for tag in TAG.findall(self._reasoning.end):
            text = text.removeprefix(tag)
        return text

    def _rendered(self, message: Message) -> Reasoned:
        text = self._template.reply_to_question([message], probes.TOOLS)
        for stop in self._stops:
            text = text.partition(stop)[0]
        # A template may end the reasoning that its prompt began.
        closes_reasoning = text.lstrip().startswith(self._reasoning.end.strip())
        return self._reasoning.split(text, opened=closes_reasoning)


def _split_by_call(message: Message) -> Messages:
    """Return a message for each call. Only the first has the text that came with them."""
    split = []
    for call in calls_of(message):
        split.append(message | {"tool_calls": [call]})
        message = {"role": "assistant", "content": ""}
    return split


def _place_of_call(waiting: Messages, result: Message) -> int:
    """Find the call that a result answers: the one with its id, or else the first."""
    ids = [calls_of(message)[0]["id"] for message in waiting]
    return ids.index(result["tool_call_id"]) if result.get("tool_call_id") in ids else 0
