"""Between chats and token ids."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from guessgym.calls import Message, calls_of, read_chat, tool_call, with_objects
from guessgym.errors import InputError
from guessgym.replies import split_reasoning
from guessgym.task import Messages
from guessgym_train.engine.base import Pair, Tokens
from guessgym_train.engine.plain import until_stop
from guessgym_train.models.tool_format import ToolFormat

# Roles, each with a text or with parts of a kind and a value, and then any other fields as JSON.
Chat = list[tuple[Any, ...]]

_SEAM = "\U0010fffe"  # a noncharacter: text is encoded in pieces where it stands
_TAG = re.compile(r"</?([\w.:-]+)>")
_CACHED_PROMPTS = 4096


class ChatCodec:
    """Tokenises as TRL does, except that a control token in someone's text stays text."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any] | None = None) -> None:
        self.tokenizer, self._options = tokenizer, template_options or {}
        self._controls = _control_tokens(tokenizer)
        written = sorted((text for text in self._controls.values() if len(text) > 1), key=len)
        self._control_text = re.compile("|".join(map(re.escape, written[::-1])) or r"(?!)")
        self._prompt = lru_cache(_CACHED_PROMPTS)(self._encode_chat)
        self._opens_reasoning = self._render([("user", "?")]).rstrip().endswith("<think>")

    def prompt(self, messages: Messages, tools: Sequence[Any] = ()) -> Tokens:
        return self._prompt(tuple(map(_frozen, messages)), json.dumps(tools) if tools else "")

    def turn(self, messages: Messages, tools: Sequence[Any] = ()) -> Pair:
        """The last message as a reply to those before it."""
        *before, last = messages
        if not calls_of(last):
            return self.prompt(before, tools), self.reply(last["content"])
        chat, listed = self.accepted(list(map(_frozen, messages))), json.dumps(tools)
        whole = self._render(chat, listed, prompting=False)
        shared = os.path.commonprefix([self._render(chat[:-1], listed), whole])  # noqa: RUF071
        reply = until_stop(self._encode(whole[len(shared) :]), list(self.stop_tokens(None)))
        return self.prompt(before, tools), reply

    def calling(self, reply: Sequence[int], place: int, cut_off: bool) -> Message | None:
        """The reply as the message at `place`, if it has calls. Control tokens may mark them."""
        text = split_reasoning("<think>" * self._opens_reasoning + self.tokenizer.decode(reply))[0]
        beside, calls = self._tool_format.read(text, place, cut_off)
        content = self._control_text.sub("", beside).strip()
        return {"role": "assistant", "content": content, "tool_calls": calls} if calls else None

    def reply(self, text: str) -> Tokens:
        return (*self.opening(text), self.tokenizer.eos_token_id)

    def opening(self, text: str) -> Tokens:
        """The tokens of a reply that begins with `text`."""
        if self._opens_reasoning:
            text = text.removeprefix("<think>") if text.startswith("<think>") else f"</think>{text}"
        return self._encode(self._escaped(text))

    def text(self, reply: Sequence[int]) -> str:
        text: str = self.tokenizer.decode([t for t in reply if t not in self._controls])
        # Otherwise reasoning that was cut off would be read as the answer.
        return f"<think>{text}" if self._opens_reasoning else text

    def stop_tokens(self, declared: int | list[int] | None) -> set[int]:
        """The model's own, the tokenizer's, and the one with which the template ends a turn."""
        end_of_turn = get_chat_template_end_of_turn_token_id(self.tokenizer)
        listed = declared if isinstance(declared, list) else [declared]
        return {t for t in (self.tokenizer.eos_token_id, end_of_turn, *listed) if t is not None}

    def save(self, folder: str | Path) -> None:
        self.tokenizer.save_pretrained(folder)

    def use_template(self, template: str) -> None:
        self.tokenizer.chat_template = template

    def accepted(self, chat: Chat) -> Chat:
        """The chat, with its system turn moved into the next if the template refuses one."""
        if len(chat) > 1 and chat[0][0] == "system" and not self._takes_system:
            return [(chat[1][0], f"{chat[0][1]}\n\n{chat[1][1]}"), *chat[2:]]
        return chat

    @cached_property
    def _takes_system(self) -> bool:
        with suppress(InputError):
            return bool(self._render([("system", "?"), ("user", "?")]))
        return False

    @cached_property
    def _tool_format(self) -> ToolFormat:
        if not isinstance(self._content("?"), str):
            raise InputError("A model that sees cannot call tools here. Use a text model.")
        stops = [self.tokenizer.decode([token]) for token in sorted(self.stop_tokens(None))]
        return ToolFormat(self.tokenizer, self._takes_system, stops)

    @cached_property
    def _takes_several_calls(self) -> bool:
        """Llama 3.2's template takes one in a message."""
        calls = [tool_call(1, number, "f", {}) for number in range(2)]
        said = with_objects({"role": "assistant", "content": "", "tool_calls": calls})
        with suppress(InputError):
            return bool(self._applied([{"role": "user", "content": "?"}, said], False))
        return False

    def _encode_chat(self, chat: tuple[tuple[Any, ...], ...], tools: str) -> Tokens:
        parts = [
            part for _, content, *_ in chat if not isinstance(content, str) for part in content
        ]
        tokens = self._encode(self._render(self.accepted(list(chat)), tools))
        return self._with_photos(tokens, [value for kind, value in parts if kind != "text"])

    def _render(self, chat: Chat, tools: str = "", prompting: bool = True) -> str:
        messages = [
            with_objects(
                {
                    "role": role,
                    "content": self._content(content),
                    **json.loads(self._escaped(*more or ["{}"])),
                }
            )
            for role, content, *more in chat
        ]
        if (
            (tools or any(map(calls_of, messages)))
            and self._tool_format
            and not self._takes_several_calls
        ):
            messages = _one_call_each(messages)
        return self._applied(messages, prompting, **({"tools": json.loads(tools)} if tools else {}))

    def _applied(self, messages: Messages, prompting: bool, **tools: Any) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompting, tokenize=False, **self._options | tools
            )
        except TemplateError as error:
            raise InputError(f"The model's chat template refuses this chat: {error}") from None
        return text

    def _content(self, content: Any) -> Any:
        parts = [("text", content)] if isinstance(content, str) else content
        return self._escaped("".join(value for kind, value in parts if kind == "text"))

    def _with_photos(self, tokens: Tokens, urls: list[str]) -> Tokens:
        if urls:
            raise InputError("The environment shows an image, and the model cannot see.")
        return tokens

    def _escaped(self, text: str) -> str:
        return self._control_text.sub(lambda found: f"{found[0][0]}{_SEAM}{found[0][1:]}", text)

    def _encode(self, text: str) -> Tokens:
        pieces = text.encode(errors="replace").decode().split(_SEAM)  # half a character has no id
        encode = self.tokenizer.encode
        return tuple(t for p in pieces for t in encode(p, add_special_tokens=False, verbose=False))


def _frozen(message: Message) -> tuple[Any, ...]:
    if not isinstance(content := message["content"] or "", str):
        content = tuple(
            (p["type"], p["text"] if "text" in p else p["image_url"]["url"]) for p in content
        )
    more: Message = {name: message[name] for name in ("tool_call_id", "name") if name in message}
    if calls := calls_of(message):  # an env may have written them as people do
        more["tool_calls"] = calls_of(
            read_chat([{"role": "assistant", "tool_calls": calls}], "A chat")[0]
        )
    return message["role"], content, *([json.dumps(more, ensure_ascii=False)] if more else [])


def _one_call_each(messages: Messages) -> Messages:
    results = iter([message for message in messages if message["role"] == "tool"])
    chat: Messages = []
    for message in (each for each in messages if each["role"] != "tool"):
        chat += [] if calls_of(message) else [message]
        for call in calls_of(message):
            chat += [message | {"tool_calls": [call]}, *islice(results, 1)]
    return chat


def _control_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens, less pairs of tags such as <think>, which are part of a reply."""
    special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
    framing = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    tags = set(special.values()) - framing
    return {
        token: text
        for token, text in special.items()
        if not ((tag := _TAG.fullmatch(text)) and {f"<{tag[1]}>", f"</{tag[1]}>"} <= tags)
    }
