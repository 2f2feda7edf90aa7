"""How a local model writes tool calls: as its own template has them, or else in a short format.

Ours is a list of Python calls, as in `[price(item="lamp")]`. It is put into the tokenizer, so that
any server that reads chat and response templates can use the trained model.
"""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

from transformers.utils.chat_parsing.content_parsers import process_field
from transformers.utils.chat_parsing.response_templates import load_response_template
from trl.chat_template_utils import add_response_schema, supports_tool_calling

from guessgym.calls import Message, broken_call, tool_call

_CLOSINGS_TRIED = 8  # since an argument may hold the closing tag
_BETWEEN_CALLS = re.compile(r"(?<=\)),\s*(?=\w+\()")
# It rewrites a chat as plain turns, before the model's own template renders it. Calls and their
# results stay within the assistant's turn, since the frame of two more would cost a dozen tokens.
_AS_PLAIN_TURNS = """\
{%- set plain = namespace(chat=[], head='', open='') %}
{%- for tool in tools or [] %}
{%- set names %}{% for name, schema in (tool.function.parameters.properties or {}) | items %}{{ name }}{{ '' if loop.last else ', ' }}{% endfor %}{% endset %}
{%- set plain.head = (plain.head or 'Tools:') ~ '\\n' ~ tool.function.name ~ '(' ~ names ~ '): ' ~ tool.function.description %}
{%- endfor %}
{%- for message in messages %}
{%- if loop.first and plain.head and (message.role == 'system' or not TAKES_SYSTEM) %}
{%- set plain.chat = [{'role': message.role, 'content': plain.head ~ '\\n\\n' ~ message.content}] %}
{%- elif loop.first and plain.head %}
{%- set plain.chat = [{'role': 'system', 'content': plain.head}, message] %}
{%- elif message.role == 'tool' %}
{%- set plain.open = plain.open ~ message.content ~ '\\n' %}
{%- elif message.tool_calls %}
{%- set calls %}
{%- for call in message.tool_calls %}{{ call.function.name }}(
{%- for key, value in call.function.arguments | items %}{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor -%}
){{ '' if loop.last else ', ' }}{% endfor %}
{%- endset %}
{%- set plain.open = plain.open ~ (message.content ~ '\\n' if message.content else '') ~ '[' ~ calls ~ ']' ~ ('' if loop.last else '\\n') %}
{%- elif plain.open %}
{%- set own = message.content if message.role == 'assistant' else '' %}
{%- set plain.chat = plain.chat + [{'role': 'assistant', 'content': plain.open ~ own}] + ([] if message.role == 'assistant' else [message]) %}
{%- set plain.open = '' %}
{%- else %}
{%- set plain.chat = plain.chat + [message] %}
{%- endif %}
{%- endfor %}
{%- if plain.open and not add_generation_prompt %}
{%- set plain.chat = plain.chat + [{'role': 'assistant', 'content': plain.open}] %}
{%- set plain.open = '' %}
{%- endif %}
{%- set messages = plain.chat %}
{%- set tools = none %}"""  # noqa: E501


class ToolFormat:
    def __init__(self, tokenizer: Any, takes_system: bool, stops: list[str]) -> None:
        """Gives the tokenizer what it lacks."""
        if not getattr(tokenizer, "response_template", None):
            with suppress(ValueError):
                add_response_schema(tokenizer)
        fields = (getattr(tokenizer, "response_template", None) or {}).get("fields", ())
        if "tool_calls" not in fields or not supports_tool_calling(tokenizer):
            prefix = _AS_PLAIN_TURNS.replace("TAKES_SYSTEM", str(takes_system).lower())
            own = tokenizer.chat_template.removesuffix("\n")  # as Jinja does at a template's end
            tokenizer.chat_template = f"{prefix}{own}{{{{ plain.open }}}}"
            tokenizer.response_template = _response_template(stops)
        self._field = load_response_template(tokenizer.response_template).fields["tool_calls"]

    def read(self, text: str, place: int, cut_off: bool) -> tuple[str, list[Message]]:
        """The text beside the calls, and the calls. A broken one spoils no other."""
        field, beside, position, calls = self._field, "", 0, list[Message]()
        while position < len(text) and (opened := field.open_re.search(text, position)):
            closings = field.close_re.finditer(text, opened.end()) if field.close_re else ()
            ends = [(*m.span(), m.groupdict()) for m in islice(closings, _CLOSINGS_TRIED)]
            ends += [] if cut_off else [(len(text), len(text), {})]
            tried = (
                (self._functions(text[opened.end() : start], opened.groupdict() | groups), end)
                for start, end, groups in ends
            )
            start, end, _ = ends[0] if ends else (len(text), len(text), {})
            functions, end = next(filter(lambda each: each[0], tried), (None, end))
            for each in functions or self._one_by_one(text[opened.end() : start]):
                if isinstance(each, str):
                    calls.append(broken_call(place, len(calls), each))
                else:
                    calls.append(tool_call(place, len(calls), each["name"], each.get("arguments")))
            beside, position = beside + text[position : opened.start()], max(end, position + 1)
        return beside + text[position:], calls

    def _functions(self, body: str, captures: dict[str, str]) -> list[Any] | None:
        try:
            value = process_field(body, self._field, captures)
            functions = [
                each["function"] for each in (value if isinstance(value, list) else [value])
            ]
            return functions if all(isinstance(each["name"], str) for each in functions) else None
        except (ValueError, LookupError, TypeError, RecursionError):
            return None

    def _one_by_one(self, body: str) -> list[Any]:
        """What a broken list of calls holds: functions, and the text of those that are broken."""
        if self._field.content != "python-call-list":
            return [body.strip()]
        pieces = _BETWEEN_CALLS.split(body.strip().removeprefix("[").removesuffix("]"))
        return [f for piece in pieces for f in self._functions(f"[{piece}]", {}) or [piece]]


def _response_template(stops: list[str]) -> dict[str, Any]:
    end = {"close_pattern": "|".join(map(re.escape, stops))}
    call = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    calls = {"open_pattern": r"(?:^|\n)(?=\[\w+\()", "content": "python-call-list", **end}
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": r"\Z",
        "fields": {
            "tool_calls": calls | {"transform": call, "transform_each": True},
            "content": {"content": "text", **end},
        },
    }
