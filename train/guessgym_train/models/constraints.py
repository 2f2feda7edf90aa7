"""Grammars that hold a model's tool calls to their schemas, and its answers to a given form.

A grammar is written in the model's own format, as the codec has learned that from the template:

    reply:  thought?  (answer  |  text?  calls)
"""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from guessgym.errors import InputError, warn
from guessgym.game import ReplyForm
from guessgym.types import Episode, ToolSchema
from guessgym_train.engine.constraints.grammar import (
    Grammar,
    GrammarCompiler,
    GrammarError,
    json_rule,
)
from guessgym_train.models.codec import ChatCodec
from guessgym_train.models.formats.syntax import ANY_WORD, CallSyntax, ListedArguments
from guessgym_train.models.formats.template import TAG

_CACHED_GRAMMARS = 256
_ANY_TEXT = "/(?s:.*)/"
_WORD = r"/[\w.$@-]{1,64}/"
_ESCAPED_TEXT = r"/([^QUOTE\\\n]|\\.)*/"


class ReplyConstraints:
    """It gives each episode the grammar of its replies, if its tools or the form call for one."""

    def __init__(
        self, codec: ChatCodec, stop_tokens: Sequence[int], form: ReplyForm | None
    ) -> None:
        self._codec = codec
        self._stop_tokens = stop_tokens
        self._form = form
        self._grammar = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def of(self, episode: Episode) -> Grammar | None:
        """Return the constraint on the episode's next reply."""
        if not episode.tools and self._form is None:
            return None
        if episode.tools and not self._codec.tool_format.syntax.opening.strip():
            return None  # Nothing marks where such a call begins, so no grammar can tell.
        is_thinking = self._codec.opens_reasoning(episode.messages)
        return self._grammar(json.dumps(list(episode.tools)), is_thinking)

    @cached_property
    def _compiler(self) -> GrammarCompiler:
        return GrammarCompiler(self._codec.tokenizer, self._stop_tokens)

    def _compile(self, tools_as_json: str, is_thinking: bool) -> Grammar:
        tools = json.loads(tools_as_json)
        try:
            return self._build(tools, is_thinking)
        except GrammarError:  # Compiling each tool alone is slow, so it is done only now.
            tools = [self._with_usable_schema(tool) for tool in tools]
        try:
            return self._build(tools, is_thinking)
        except GrammarError as error:
            raise InputError(
                f"Replies cannot be held to this schema or grammar: {error}. Mend it, or pass "
                "--constrain false."
            ) from None

    def _with_usable_schema(self, tool: ToolSchema) -> ToolSchema:
        """Return the tool, with any arguments allowed if its schema is more than we can follow."""
        function = tool["function"]
        try:
            self._compiler.json_schema(_arguments_schema(tool))
        except GrammarError as error:
            warn(f"The arguments of {function['name']} are not held to their schema: {error}")
            anything = {"type": "object", "additionalProperties": True}
            return {**tool, "function": {**function, "parameters": anything}}
        return tool

    def _build(self, tools: Sequence[ToolSchema], is_thinking: bool) -> Grammar:
        rules = _Rules(self._compiler)
        replies = [self._answer(rules)]
        if tools:
            syntax = self._codec.tool_format.syntax
            replies.append(_calls(rules, syntax, tools, after_text=self._form is None))
        thought = self._thought(rules, is_thinking)
        return self._compiler.lark(rules.grammar(f"{thought} ({' | '.join(replies)})"))

    def _answer(self, rules: "_Rules") -> str:
        """Return the rule of a reply that calls nothing."""
        lead = self._codec.reasoning_format.lead
        if self._form is None:
            body = "TEXT"
        elif self._form.schema is not None:
            body = rules.add(json_rule(self._form.schema))
        else:
            body = rules.add(f"%lark {{\n{self._form.grammar}\n}}")
        return f"({rules.literal(lead)})? {body}" if lead else body

    def _thought(self, rules: "_Rules", is_thinking: bool) -> str:
        """Return the rule of what comes before the answer, in a model that reasons."""
        if not self._codec.reasons:
            return ""
        marks = self._codec.reasoning_format
        up_to_its_end = f"{rules.text_up_to(marks.end.strip())} SPACE?"
        if is_thinking:
            return up_to_its_end
        return f"({rules.literal(marks.start.strip())} {up_to_its_end})?"


class _Rules:
    """The rules of one grammar in Lark's notation, while it is written."""

    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._lines = [f"TEXT: {_ANY_TEXT}", r"SPACE: /\s{1,4}/"]

    def add(self, body: str, options: str = "") -> str:
        """Add a rule, and return its name."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def grammar(self, start: str) -> str:
        """Return the whole grammar."""
        return "\n".join([f"start: {start}", *self._lines])

    def literal(self, text: str) -> str:
        """Return exactly one of a format's texts, in which a call's id may be any word."""
        pieces = [self._compiler.literal(piece) if piece else "" for piece in text.split(ANY_WORD)]
        return f" {_WORD} ".join(pieces)

    def loosely(self, text: str) -> str:
        """Return one of a format's texts with any outer spaces, which templates place unevenly."""
        return f"SPACE? {self.literal(text.strip())} SPACE?"

    def text_up_to(self, text: str, may_follow_text: bool = True) -> str:
        """Return any text, and then `text` at the first place where that begins to appear."""
        tag = TAG.search(text)
        head = text[: tag.end()] if tag and not text[: tag.start()].strip() else text
        head = head.partition(ANY_WORD)[0]
        rest = self.literal(text[len(head) :])

        first = self._compiler.literal(head.strip() if may_follow_text else head)
        trailing_space = self.literal(head[len(head.rstrip()) :]) if may_follow_text else ""
        before = "TEXT" if may_follow_text else ""
        if "<[" in first:  # Text never holds a special token, so it ends there by itself.
            return f"{before} {first} {trailing_space} {rest}"
        # Without `lazy`, free text would run on over the mark.
        return f"{self.add(f'{before} {first}', '[lazy]')} {trailing_space} {rest}"


def _calls(rules: _Rules, syntax: CallSyntax, tools: Sequence[ToolSchema], after_text: bool) -> str:
    """Return the rule of a reply with calls."""
    alternatives = []
    for tool in tools:
        schema = _arguments_schema(tool)
        name = rules.literal(tool["function"]["name"] + syntax.after_name)
        if syntax.listed:
            arguments = _listed_arguments(rules, syntax.listed, schema)
        else:
            arguments = rules.add(json_rule(schema))
        alternatives.append(f"{name} {arguments}")
    call = rules.add(" | ".join(alternatives))

    # Without a tag, only its place at the very start sets a call apart from text.
    has_tag = TAG.match(syntax.opening.lstrip()) is not None
    opening = rules.text_up_to(syntax.opening, may_follow_text=after_text and has_tag)
    # After a JSON object the format's texts are exact, and so they are forced and cost no pass.
    written = rules.loosely if syntax.listed else rules.literal
    more = "" if syntax.between is None else f"({written(syntax.between)} {call})*"
    return f"{opening} {call} {more} {written(syntax.closing)}"


def _arguments_schema(tool: ToolSchema) -> dict[str, Any]:
    """Return the schema of a tool's arguments. It allows no others, unless it says so."""
    parameters = tool["function"].get("parameters") or {}
    return {"type": "object", "additionalProperties": False, **parameters}


def _listed_arguments(rules: _Rules, listed: ListedArguments, schema: Mapping[str, Any]) -> str:
    """Return the rule of arguments that are written one by one.

    They stand in their schema's order, or in the alphabet's, into which some templates sort them.
    """
    names = tuple(schema.get("properties") or ())
    orders = dict.fromkeys([names, tuple(sorted(names))])
    return f"({' | '.join(_in_order(rules, listed, schema, order) for order in orders)})"


def _in_order(
    rules: _Rules, listed: ListedArguments, schema: Mapping[str, Any], names: Sequence[str]
) -> str:
    required = schema.get("required", ())
    separator = rules.loosely(listed.separator)
    # Both are of the arguments from some point on. Once one is written, a separator must follow.
    if_none_written = '""'
    if_some_written = '""'
    for name in reversed(names):
        own_schema = schema["properties"][name]
        if "$defs" in schema:
            own_schema = {**own_schema, "$defs": schema["$defs"]}
        key = rules.literal(listed.before_key + name)
        argument = rules.add(f"{key} {_listed_value(rules, listed, own_schema)}")
        as_first = f"{argument} {if_some_written}"
        as_later = f"{separator} {as_first}"
        if name not in required:
            as_first += f" | {if_none_written}"
            as_later += f" | {if_some_written}"
        if_none_written = rules.add(as_first)
        if_some_written = rules.add(as_later)
    return if_none_written


def _listed_value(rules: _Rules, listed: ListedArguments, schema: Mapping[str, Any]) -> str:
    """Return the rule of one argument, from the end of its key."""
    choices = schema.get("enum", ())
    end_of_text = (listed.after_text + listed.after_value).rstrip()
    if choices and all(isinstance(choice, str) for choice in choices):
        whole = [rules.literal(listed.before_text + choice + end_of_text) for choice in choices]
        return f"({' | '.join(whole)})"

    alternatives = []
    if _allows(schema, "string"):
        if listed.escapes_text:
            text = _ESCAPED_TEXT.replace("QUOTE", listed.after_text)
            rest = f"{text} {rules.literal(end_of_text)}"
        else:
            rest = rules.text_up_to(end_of_text)
        alternatives.append(f"{rules.literal(listed.before_text)} {rest}")
    if schema.get("type") != "string":
        values = [rules.add(json_rule(schema))]
        # Many of these templates write values as Python does.
        if _allows(schema, "boolean"):
            values += ['"True"', '"False"']
        if _allows(schema, "null"):
            values.append('"None"')
        before = rules.literal(listed.before_value)
        after = rules.literal(listed.after_value.rstrip())
        alternatives.append(f"{before} ({' | '.join(values)}) {after}")
    return f"({' | '.join(alternatives)})"


def _allows(schema: Mapping[str, Any], kind: str) -> bool:
    """Return whether the schema names this JSON type, by itself or as one of several."""
    kinds = schema.get("type", ())
    if kind == kinds or (isinstance(kinds, list) and kind in kinds):
        return True
    return any(_allows(option, kind) for option in schema.get("anyOf", ()))
