"""Between chats and token ids, in each model's own format."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from guessgym.calls import Message, arguments_of, calls_of, read_chat
from guessgym.errors import InputError
from guessgym.replies import asks_for_reasoning, split_reasoning
from guessgym.task import Messages, text_of
from guessgym_train.engine.base import Pair, Tokens
from guessgym_train.models.formats.controls import Marks, control_tokens, encode
from guessgym_train.models.formats.endings import learn_endings
from guessgym_train.models.formats.reasoning import (
    END_THINK,
    THINK,
    USUAL_FORMAT,
    Reasoned,
    in_usual_tags,
    learn_reasoning_format,
)
from guessgym_train.models.formats.template import ChatTemplate, Tools
from guessgym_train.models.formats.tools import ToolFormat

_CACHED_PROMPTS = 4096


class _Part(NamedTuple):
    """A piece of a message's content: a text, or the URL of a photo."""

    is_photo: bool
    value: str


class _FrozenMessage(NamedTuple):
    """A message in a form that a cache can take as its key."""

    role: str
    parts: tuple[_Part, ...]
    tool_fields: str  # the JSON of its calls, or of the call that it answers


class ChatCodec:
    """Tokenises as TRL does, except that a control token in someone's text stays text."""

    sees = False

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template_options: Mapping[str, object] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, template_options or {}, self.sees)
        self.reasoning_format = learn_reasoning_format(self._template)
        self._endings = learn_endings(self._template, self.reasoning_format)
        self._cached_prompt = lru_cache(_CACHED_PROMPTS)(self._encode_chat)

        controls = control_tokens(tokenizer)
        self._controls = Marks(controls.values())
        # What a tool is given or returns is data, in which even a tag of reasoning is plain text.
        self._marks_in_data = Marks([*controls.values(), THINK, END_THINK])
        # Control tokens are no part of a reply's text, but some are needed to find its answer.
        frame = self.reasoning_format.start + self.reasoning_format.end + self.reasoning_format.lead
        self._frame_controls = Marks(text for text in controls.values() if text in frame)
        self._unread_tokens = {token for token, text in controls.items() if text not in frame}

    # From chats to tokens

    def prompt(self, messages: Messages, tools: Tools = ()) -> Tokens:
        """Return the tokens after which the model replies to the chat."""
        frozen_tools = json.dumps(list(tools)) if tools else ""
        return self._cached_prompt(tuple(map(_frozen, messages)), frozen_tools)

    def reply(self, text: str) -> Tokens:
        """Return the tokens of a whole reply to a user."""
        reply = USUAL_FORMAT.split(self._controls.escaped(text), opened=False)
        tokens = self._encode_reply(
            reply, self.reasoning_format.lead, self.reasoning_format.opened_after_user
        )
        return (*tokens, self.tokenizer.eos_token_id)

    def turn(self, messages: Messages, tools: Tools = ()) -> Pair:
        """Return the prompt and the reply that teach a chat's last message.

        Its `reasoning_content` is taught only to a model that reasons.
        """
        *before, last = messages
        message = self._escaped(_frozen(last))
        reply = USUAL_FORMAT.split(text_of(message["content"]), opened=False)
        if self.reasons and last.get("reasoning_content"):
            reply = reply._replace(reasoning=self._controls.escaped(last["reasoning_content"]))
        opened = self.opens_reasoning(before)
        if calls_of(message):
            written = self.tool_format.write(message | {"content": reply.answer or ""})
            reply = Reasoned(reply.reasoning or written.reasoning, written.answer)
            tokens = (*self._encode_reply(reply, "", opened), self._endings.calls)
        else:
            tokens = (
                *self._encode_reply(reply, self.reasoning_format.lead, opened),
                self._endings.answer,
            )
        return self.prompt(before, tools), tokens

    def as_turns(self, messages: Messages) -> Messages:
        """Return the chat as the model would have it: some make only one call in a turn."""
        if not any(map(calls_of, messages)):
            return messages
        return self.tool_format.one_call_each(messages)

    # From tokens to chats

    def text(self, reply: Sequence[int], messages: Messages | None = None) -> str:
        """Return the text of a reply to `messages`, with any reasoning in <think> tags."""
        decoded = self.tokenizer.decode([t for t in reply if t not in self._unread_tokens])
        parts = self.reasoning_format.split(decoded, self.opens_reasoning(messages or []))
        return self._frame_controls.removed_from(in_usual_tags(parts))

    def message(self, reply: Sequence[int], messages: Messages, tools: Tools = ()) -> Message:
        """Return a reply, given without its stop token, as the next message of the chat.

        The content has no reasoning, unless the chat asks for <think> tags.
        """
        text = self.text(reply, messages)
        calls: list[Message] = []
        if tools:
            # Control tokens may mark calls, so they are decoded too.
            decoded = self.tokenizer.decode(list(reply))
            reasoning, answer = self.reasoning_format.split(decoded, self.opens_reasoning(messages))
            beside, calls = self.tool_format.read(answer or "", tools, len(messages))
            if calls:
                text = self._controls.removed_from(in_usual_tags(Reasoned(reasoning, beside)))
                text = text.strip()
        if (THINK in text or END_THINK in text) and not asks_for_reasoning(messages):
            text = split_reasoning(text)[0].strip()
        message: Message = {"role": "assistant", "content": text}
        if calls:
            message["tool_calls"] = calls
        return message

    # The model's format

    @property
    def reasons(self) -> bool:
        """Whether the model's template has a place for reasoning."""
        return self.reasoning_format.is_native

    @cached_property
    def tool_format(self) -> ToolFormat:
        """How the model calls tools. It may change the template, so it waits until it is needed."""
        if self.sees:
            raise InputError("A model that sees cannot call tools here. Use a text model.")
        stops = [self.tokenizer.decode([token]) for token in sorted(self.stop_tokens(None))]
        return ToolFormat(self._template, self.reasoning_format, stops)

    def list_tools_briefly(self) -> None:
        """From now on, and in the saved template, show each tool as one line and not its schema."""
        self.tool_format.list_briefly()
        self._cached_prompt.cache_clear()

    def adopt_end_of_turn(self) -> None:
        """Make the token that ends the template's turns the end token, with which `reply` ends.

        This is for a new adapter. A stored one has learned the end token that it was saved with.
        """
        self.tokenizer.eos_token = self.tokenizer.convert_ids_to_tokens(self._endings.answer)

    def stop_tokens(self, declared: int | list[int] | None) -> set[int]:
        """Return the `declared` stop tokens, the tokenizer's, and those that end a turn."""
        listed = declared if isinstance(declared, list) else [declared]
        tokens = [*listed, self.tokenizer.eos_token_id, *self._endings]
        return {token for token in tokens if token is not None}

    def accepted(self, chat: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """Return roles and texts with each instruction in a role that the template shows."""
        messages = [{"role": role, "content": content} for role, content in chat]
        return [(each["role"], each["content"]) for each in self._template.accepted(messages)]

    def use_template(self, template: str) -> None:
        """Replace the chat template by one that writes replies in the same format."""
        self.tokenizer.chat_template = template
        self._cached_prompt.cache_clear()

    def save(self, folder: str | Path) -> None:
        """Save the tokenizer, whose template has all that was added for tools."""
        self.tokenizer.save_pretrained(folder)

    def opens_reasoning(self, messages: Messages) -> bool:
        """Tell whether the prompt for this chat ends inside the model's reasoning."""
        if messages and messages[-1]["role"] == "tool":
            return self.reasoning_format.opened_after_tool
        return self.reasoning_format.opened_after_user

    def _encode_reply(self, reply: Reasoned, lead: str, opened: bool) -> Tokens:
        text = self.reasoning_format.written(reply.reasoning, opened)
        if reply.answer is None:
            return encode(self.tokenizer, text.removesuffix(self.reasoning_format.end))
        return encode(self.tokenizer, text + lead + reply.answer)

    def _encode_chat(self, chat: tuple[_FrozenMessage, ...], frozen_tools: str) -> Tokens:
        messages = self._template.accepted([self._escaped(message) for message in chat])
        tools = self._controls.escaped(json.loads(frozen_tools or "[]"))
        if tools or any(map(calls_of, messages)):
            messages = self.tool_format.one_call_each(messages)
        tokens = encode(self.tokenizer, self._template.render(messages, tools, prompting=True))
        urls = [part.value for message in chat for part in message.parts if part.is_photo]
        return self._with_photos(tokens, urls)

    def _escaped(self, frozen: _FrozenMessage) -> Message:
        """Return the message for the template, with no text that would become a control token."""
        marks = self._marks_in_data if frozen.role == "tool" else self._controls
        content: str | list[Message]
        if self.sees:
            content = [_for_template(part) for part in frozen.parts]
        else:
            content = "".join(part.value for part in frozen.parts if not part.is_photo)
        message = {"role": frozen.role, "content": marks.escaped(content)}
        tool_fields = json.loads(frozen.tool_fields)
        for call in calls_of(tool_fields):
            # JSON's own escapes could hide a mark.
            arguments = self._marks_in_data.escaped(arguments_of(call) or {})
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        return message | self._controls.escaped(tool_fields)

    def _with_photos(self, tokens: Tokens, urls: list[str]) -> Tokens:
        """Return the prompt with the tokens of its photos in their places."""
        if urls:
            raise InputError("The environment shows an image, and the model cannot see.")
        return tokens


def _frozen(message: Message) -> _FrozenMessage:
    content = message.get("content") or ""
    if isinstance(content, str):
        parts = [_Part(False, content)]
    else:
        parts = [_part_of(given) for given in content]
    tool_fields: Message = {key: message[key] for key in ("tool_call_id", "name") if key in message}
    if calls_of(message):  # an env may have written them as people do
        [tidied] = read_chat([{"role": "assistant", "tool_calls": calls_of(message)}], "A chat")
        tool_fields["tool_calls"] = calls_of(tidied)
    return _FrozenMessage(message["role"], tuple(parts), json.dumps(tool_fields))


def _part_of(given: Message) -> _Part:
    if "text" in given:
        return _Part(False, given["text"])
    return _Part(True, given["image_url"]["url"])


def _for_template(part: _Part) -> Message:
    return {"type": "image"} if part.is_photo else {"type": "text", "text": part.value}
