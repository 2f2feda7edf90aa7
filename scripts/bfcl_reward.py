"""Rewards that score tool calls as the Berkeley Function Calling Leaderboard does for Python.

A row has its own `tools`, a `category`, and `accepted`: for each wanted call, its name with all
right values of each argument. An empty text among those means that it may be left out.

    guessgym eval --dataset bfcl.jsonl --eval_dataset bfcl.jsonl -m MODEL -n -1 \\
      --reward scripts/bfcl_reward.py:accepted_calls,simple,multiple,parallel,irrelevance \\
      --reward_weights 1 0 0 0 0
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from guessgym.calls import UNKNOWN_TOOL

Json = Mapping[str, Any]
Column = Sequence[Sequence[Json]]  # It has a list of messages, calls or tools for each episode.

_OPTIONAL = ""
_IGNORED_IN_TEXTS = re.compile(r"[ ,./\-_*^]")
_TYPES = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
}


def accepted_calls(completions: Column, accepted: Column, tools: Column) -> list[float]:
    """Give 1 to each reply that makes just the wanted calls, in any order."""
    rows = zip(completions, accepted, tools, strict=True)
    return [float(_is_right(chat[0], wanted, offered)) for chat, wanted, offered in rows]


def _of_category(name: str) -> Callable[..., list[float | None]]:
    """Return a reward that scores only one set of rows, so that its mean is that set's score."""

    def reward(
        completions: Column, accepted: Column, tools: Column, category: Sequence[str]
    ) -> list[float | None]:
        scores = zip(accepted_calls(completions, accepted, tools), category, strict=True)
        return [score if own == name else None for score, own in scores]

    return reward


simple = _of_category("simple")
multiple = _of_category("multiple")
parallel = _of_category("parallel")
irrelevance = _of_category("irrelevance")


def _is_right(reply: Json, wanted_calls: Sequence[Json], tools: Sequence[Json]) -> bool:
    """Give each wanted call the first of the reply's that matches it, and leave none over."""
    calls = [call["function"] for call in reply.get("tool_calls") or ()]
    if any(call["name"] == UNKNOWN_TOOL for call in calls):
        return not wanted_calls  # A reply that cannot be parsed counts as one with no call.
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for wanted in wanted_calls:
        [(name, choices)] = wanted.items()
        matching = [
            call
            for call in calls
            if call["name"] == name and _arguments_match(call["arguments"], choices, schemas[name])
        ]
        if not matching:
            return False
        calls.remove(matching[0])
    return not calls


def _arguments_match(arguments: Json, choices: Json, schema: Json) -> bool:
    properties = schema["properties"]
    needed = {*schema.get("required", ()), *_not_optional(choices)}
    if not needed <= arguments.keys() <= properties.keys() & choices.keys():
        return False
    return all(_value_matches(arguments[key], choices[key], properties[key]) for key in arguments)


def _value_matches(value: object, choices: Sequence[Any], schema: Json) -> bool:
    declared = _type_of(schema)
    if declared is float and type(value) is int:
        value = float(value)
    if not _has_type(value, declared, choices):
        return False
    # Choices of another type than the declared one are names of variables, and compared as such.
    if _type_of_choices(choices) not in (None, declared):
        return value in choices
    if isinstance(value, dict):
        return any(_object_matches(value, choice) for choice in choices)
    if isinstance(value, list):
        return _list_matches(value, choices, _type_of(schema.get("items", {})))
    return _plain(value) in map(_plain, choices)


def _list_matches(items: list[object], choices: Sequence[Any], item_type: type) -> bool:
    """Compare lists item by item. Inside a list, an integer does not pass as a declared float."""
    is_typed_rightly = any(
        choice == _OPTIONAL or all(_has_type(item, item_type, choice) for item in items)
        for choice in choices
    )
    if not is_typed_rightly:
        return False
    same_length = [choice for choice in choices if len(choice) == len(items)]
    if item_type is dict:
        return any(all(map(_object_matches, items, choice)) for choice in same_length)
    return any(list(map(_plain, items)) == list(map(_plain, choice)) for choice in same_length)


def _object_matches(value: object, choices: object) -> bool:
    """Compare an object with one that lists the right values of each key."""
    if not (isinstance(value, dict) and isinstance(choices, dict)):
        return False
    if not _not_optional(choices) <= value.keys() <= choices.keys():
        return False
    return all(_plain(value[key]) in map(_plain, choices[key]) for key in value)


def _not_optional(choices: Json) -> set[str]:
    return {key for key, values in choices.items() if _OPTIONAL not in values}


def _type_of(schema: Json) -> type:
    """Return the Python type that a schema declares. The leaderboard takes "any" for text."""
    return _TYPES.get(schema.get("type", "string"), str)


def _type_of_choices(choices: Sequence[object]) -> type | None:
    return next((type(choice) for choice in choices if choice != _OPTIONAL), None)


def _has_type(value: object, declared: type, choices: Sequence[object]) -> bool:
    return type(value) in (declared, _type_of_choices(choices))


def _plain(value: object) -> object:
    """Return a text without its case, spaces and some punctuation, and another value as it is."""
    if not isinstance(value, str):
        return value
    return _IGNORED_IN_TEXTS.sub("", value).lower().replace("'", '"')
