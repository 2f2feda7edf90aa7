"""A chat template as a table, for a server that cannot run Jinja.

A prompt is a row of slots, such as a user's text or the name of a call, with the template's own
text between them. In the usual templates that text depends only on the two slots beside it:

    start   <|im_start|>system\\n   system   <|im_end|>\\n<|im_start|>user\\n   user   …   end
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

from guessgym.calls import Message, arguments_of, calls_of, tool_call
from guessgym.task import Messages
from guessgym_train.models.formats import probes
from guessgym_train.models.formats.template import ANSWER, QUESTION, ChatTemplate, Tools

_SYSTEM: Message = {"role": "system", "content": "probe_system"}
_LATER_SYSTEM: Message = {"role": "system", "content": "probe_later_system"}
_VALUE = 1234567
_LISTED_TOOL: Message = {
    "type": "function",
    "function": {
        "name": "probe_listed",
        "description": probes.DESCRIPTION,
        "parameters": {"type": "object", "properties": {}},
    },
}
_QUOTED_RESULT = json.dumps(probes.RESULT)
_LISTED_BRIEFLY = f"probe_listed(): {probes.DESCRIPTION}"

# The texts of made-up chats, each with the slot that it fills.
_SLOTS = {
    _SYSTEM["content"]: "system",
    _LATER_SYSTEM["content"]: "later_system",
    QUESTION["content"]: "user",
    ANSWER["content"]: "assistant",
    probes.FIRST_TOOL: "name",
    probes.SECOND_TOOL: "name",
    probes.FIRST_KEY: "key",
    probes.SECOND_KEY: "key",
    str(_VALUE): "value",
    probes.RESULT: "result",
    _QUOTED_RESULT: "result",
    _LISTED_BRIEFLY: "tool",
    json.dumps(_LISTED_TOOL): "tool",
    json.dumps(_LISTED_TOOL, indent=4): "tool",
}
_ANY_SLOT = re.compile(f"({'|'.join(map(re.escape, _SLOTS))})")


@dataclass(frozen=True)
class Layout:
    """The texts that a template puts between slots, and what it does to the slots' own texts."""

    between: dict[tuple[str, str], str]
    lists_briefly: bool  # with one line for a tool, and not its schema
    trims: bool  # the spaces around a message's text
    quotes_results: bool  # as JSON strings
    is_exact: bool  # whether the table gives every made-up chat as the template does

    @property
    def shows_tools(self) -> bool:
        """Whether the template lists tools and writes calls."""
        return ("tool", "user") in self.between and ("user", "name") in self.between

    @property
    def lists_tools_first(self) -> bool:
        """Whether the tools come before the system message."""
        return ("tool", "system") in self.between

    def listed(self, tool: Message, template: ChatTemplate) -> str:
        """Return the text that fills a tool's slot."""
        prompt = template.render([QUESTION], [tool], prompting=True)
        before = self.between["start_with_tools", "tool"]
        after = self.between["tool", "user"] + QUESTION["content"] + self.between["user", "end"]
        return prompt.removeprefix(before).removesuffix(after)


def learn_layout(template: ChatTemplate, with_tools: bool) -> Layout:
    """Render made-up chats that have each slot beside each other, and note what lies between."""
    between: dict[tuple[str, str], str] = {}
    is_exact = True
    for chat, tools in _made_up_chats(with_tools):
        prompt = template.probe(template.accepted(chat), tools, prompting=True)
        if not prompt:  # The model has never seen a chat that its template refuses.
            continue
        pieces = _ANY_SLOT.split(prompt)
        texts = pieces[::2]
        slots = [_SLOTS[piece] for piece in pieces[1::2]]
        shows_each_once = [slot for slot in slots if slot != "tool"] == _slots_of(chat)
        if not shows_each_once or any("probe_" in text for text in texts):
            is_exact = False
            continue
        start = "start_with_tools" if tools else "start"
        for pair, text in zip(pairwise([start, *slots, "end"]), texts, strict=True):
            if between.setdefault(pair, text) != text:
                is_exact = False

    spaced = QUESTION | {"content": f" {QUESTION['content']} "}
    worked_chat = [QUESTION, *probes.answered(probes.calling({}))]
    return Layout(
        between=between,
        lists_briefly=_LISTED_BRIEFLY in template.probe([QUESTION], [_LISTED_TOOL]),
        trims=spaced["content"] not in template.probe([spaced]),
        quotes_results=_QUOTED_RESULT in template.probe(worked_chat, probes.TOOLS),
        is_exact=is_exact,
    )


def _made_up_chats(with_tools: bool) -> Iterator[tuple[Messages, Tools]]:
    """Yield chats with their tools, the commonest first, since the first text found is kept."""
    openings: list[Messages] = [[], [_SYSTEM]]
    talks = [
        [QUESTION],
        [QUESTION, ANSWER, QUESTION],
        [ANSWER, QUESTION],
        [QUESTION, ANSWER, _LATER_SYSTEM, QUESTION],
        [QUESTION, _LATER_SYSTEM, ANSWER, QUESTION],
        [QUESTION, _LATER_SYSTEM],
    ]
    for opening, talk in product(openings, talks):
        yield opening + talk, []
    if not with_tools:
        return

    tools = [_LISTED_TOOL, _LISTED_TOOL]
    for opening, talk in product(openings, talks):
        yield opening + talk, tools

    arguments = {probes.FIRST_KEY: _VALUE, probes.SECOND_KEY: _VALUE}
    calls = [
        probes.calling(arguments),
        probes.calling({}),
        probes.calling(arguments, {}),
        probes.calling({}, arguments),
        ANSWER | {"tool_calls": [tool_call(1, 0, probes.FIRST_TOOL, arguments)]},
    ]
    worked = probes.answered(calls[0])
    sequels = [[], worked, [ANSWER, QUESTION], [QUESTION], [_LATER_SYSTEM, QUESTION]]
    for call, sequel in product(calls, sequels):
        yield [QUESTION, *probes.answered(call), *sequel], tools
    for call in calls:
        yield [QUESTION, call, QUESTION], tools
    for before in ([], [_SYSTEM], [QUESTION, _LATER_SYSTEM]):
        yield before + worked, tools


def _slots_of(chat: Messages) -> list[str]:
    slots = []
    for message in chat:
        if message["content"]:
            slots.append(_SLOTS[message["content"]])
        for call in calls_of(message):
            slots.append("name")
            slots += ["key", "value"] * len(arguments_of(call) or {})
    return slots
