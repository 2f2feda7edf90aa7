"""What an export adds to a client's chat, so that the model is prompted as it was in its run."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from guessgym.task import Messages
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.formats.template import Tools
from guessgym_train.runs.prompts import TEXT_SLOT

_JSON_TEXT_OR_NULL = re.compile(r'"(?:\\.|[^"\\])*"|null')

# It finds the user's last message, which calls and their results may follow.
_FIND_TEXT = """
{%- set asked = namespace(at=0) %}
{%- for each in messages %}
    {%- if each.role == 'user' %}{%- set asked.at = loop.index0 %}{%- endif %}
{%- endfor %}
{%- set given = messages[asked.at]['content'] %}
{%- set whole = given if given is string else given | map(attribute='text') | join %}
{%- set text = whole | trim %}"""


@dataclass(frozen=True)
class BuiltIn:
    """The parts of a run's prompts that a client need not send."""

    template_options: Mapping[str, object]
    tools: Tools  # They are shown if the client sends none.
    system: str | None  # So is this message.
    prompt: Messages | None  # It takes the client's last text, and replaces the chat before that.

    def chat_template(self, codec: ChatCodec) -> str:
        """Return the run's chat template, after Jinja that adds these parts to its variables."""
        lines = []
        for name, value in self.template_options.items():
            assignment = f"{{%- set {name} = {_literal(value)} %}}"
            lines.append(f"{{%- if {name} is not defined %}}{assignment}{{%- endif %}}")
        if self.tools:
            lines.append(f"{{%- set tools = tools or {_literal(list(self.tools))} %}}")
        if self.prompt:
            chat = _chat_around_text(self.prompt, codec)
            lines.append(_FIND_TEXT.strip())
            lines.append(f"{{%- set messages = {chat} + messages[asked.at + 1 :] %}}")
        elif self.system:
            lines.append(_system_by_default(self.system, codec))
        own_template: str = codec.tokenizer.get_chat_template(tools=list(self.tools) or None)
        return "\n".join(lines) + own_template


def _system_by_default(system: str, codec: ChatCodec) -> str:
    """Return Jinja that begins a chat with this system message, unless it has its own."""
    opening = [{"role": "system", "content": system}, {"role": "user", "content": TEXT_SLOT}]
    return (
        "{%- if messages[0].role == 'user' and messages[0].content is string %}\n"
        "    {%- set text = messages[0].content %}\n"
        f"    {{%- set messages = {_chat_around_text(opening, codec)} + messages[1:] %}}\n"
        "{%- elif messages[0].role not in ['system', 'developer'] %}\n"
        f"    {{%- set messages = {_chat_around_text(opening[:1], codec)} + messages %}}\n"
        "{%- endif %}"
    )


def _chat_around_text(prompt: Messages, codec: ChatCodec) -> str:
    """Return the prompt as a Jinja expression, with the variable `text` in its slot."""
    messages = []
    for role, content in codec.accepted([(each["role"], each["content"]) for each in prompt]):
        expression = " ~ text ~ ".join(_literal(piece) for piece in content.split(TEXT_SLOT))
        messages.append(f"{{'role': {_literal(role)}, 'content': {expression}}}")
    return f"[{', '.join(messages)}]"


def _literal(value: object) -> str:
    """Write a value in Jinja, which is JSON but for the name of None."""
    as_json = json.dumps(value, ensure_ascii=False)
    return _JSON_TEXT_OR_NULL.sub(lambda found: "none" if found[0] == "null" else found[0], as_json)
