"""A model's chat template, and what rendering made-up chats shows about it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from guessgym.calls import Message, calls_of, with_objects
from guessgym.errors import InputError
from guessgym.task import Messages
from guessgym_train.models.formats import probes

Tools = Sequence[Message]  # their schemas, in OpenAI's form

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")  # such as <tool_call> or [TOOL_CALLS]
_TAG_OR_CHARACTER = re.compile(r"</?[^<>\s]*>?|.", re.DOTALL)

# Made-up chats are written in words that no template has, so that each can be found again.
_QUESTION_TEXT = "probe_question"
_SYSTEM_TEXT = "probe_system"
QUESTION: Message = {"role": "user", "content": _QUESTION_TEXT}
_SYSTEM: Message = {"role": "system", "content": _SYSTEM_TEXT}
ANSWER: Message = {"role": "assistant", "content": "probe_answer"}


class ChatTemplate:
    """Renders chats with the tokenizer's template and a run's options for it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, options: Mapping[str, object], sees: bool = False
    ) -> None:
        self.tokenizer = tokenizer
        self._options = options
        self.sees = sees  # then the template takes each content as a list of parts
        # Most templates take a call's arguments as an object. Those that fail on one get its JSON.
        self._takes_objects = True
        chat_with_call = [QUESTION, probes.calling({})]
        if not self.probe(chat_with_call, probes.TOOLS):
            self._takes_objects = False

    def render(self, messages: Messages, tools: Tools = (), *, prompting: bool) -> str:
        """Return the chat as text. With `prompting`, it ends where the model's reply begins."""
        options = dict(self._options)
        if tools:
            options["tools"] = list(tools)
        chat = [self._as_taken(message) for message in messages]
        try:
            text: str = self.tokenizer.apply_chat_template(
                chat, add_generation_prompt=prompting, tokenize=False, **options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"The model's chat template refuses this chat: {error}") from None
        return text

    def probe(self, messages: Messages, tools: Tools = (), *, prompting: bool = False) -> str:
        """Render a made-up chat. One that the template refuses gives an empty text."""
        try:
            return self.render(messages, tools, prompting=prompting)
        except InputError:
            return ""

    def reply_to_question(self, messages: Messages, tools: Tools = ()) -> str:
        """Return what the template adds to a prompt for `messages`, which follow one question."""
        prompt = self.probe([QUESTION], tools, prompting=True).partition(_QUESTION_TEXT)[2]
        whole = self.probe([QUESTION, *messages], tools).partition(_QUESTION_TEXT)[2]
        return whole.removeprefix(shared_start(prompt, whole))

    @cached_property
    def takes_system(self) -> bool:
        """Whether the template shows a system message that comes first."""
        return _SYSTEM_TEXT in self.probe([_SYSTEM, QUESTION], prompting=True)

    @cached_property
    def takes_later_system(self) -> bool:
        """Whether the template shows a system message in the middle of a chat too."""
        prompt = self.probe([_SYSTEM, QUESTION, ANSWER, _SYSTEM, QUESTION], prompting=True)
        return prompt.count(_SYSTEM_TEXT) == 2

    def accepted(self, messages: Messages) -> Messages:
        """Return the chat with each instruction in a role that the template shows.

        A developer's message is a system message. One that the template would drop or refuse
        joins the system message before it, or else the user's next message.
        """
        chat: Messages = []
        follows_instruction = False
        for message in messages:
            is_instruction = message["role"] in ("system", "developer")
            if is_instruction:
                message = message | {"role": self._role_of_instruction(chat)}
            if follows_instruction and self._joins(chat[-1], message):
                chat[-1] = message | {"content": _joined(chat[-1]["content"], message["content"])}
            else:
                chat.append(message)
            follows_instruction = is_instruction
        return chat

    def _role_of_instruction(self, before: Messages) -> str:
        comes_first = all(message["role"] == "system" for message in before)
        is_shown = self.takes_system if comes_first else self.takes_later_system
        return "system" if is_shown else "user"

    def _joins(self, instruction: Message, following: Message) -> bool:
        if instruction["role"] != following["role"]:
            return False
        return following["role"] == "user" or not self.takes_later_system

    def _as_taken(self, message: Message) -> Message:
        if self.sees and isinstance(message["content"], str):
            message = message | {"content": _as_parts(message["content"])}
        if calls_of(message) and self._takes_objects:
            message = with_objects(message)
        return message


def shared_start(first: str, second: str) -> str:
    """Return the longest start of both texts that does not end in the middle of a tag."""
    pairs = zip(_TAG_OR_CHARACTER.findall(first), _TAG_OR_CHARACTER.findall(second), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def between(text: str, start: str, end: str) -> str:
    """Return what lies between the first `start` in the text and the next `end`."""
    return text.partition(start)[2].partition(end)[0]


def _as_parts(content: str | list[Message]) -> list[Message]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _joined(first: str | list[Message], second: str | list[Message]) -> str | list[Message]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return _as_parts(first) + _as_parts("\n\n") + _as_parts(second)
