"""Rewards for extracting an order's fields as JSON. The rows beside them are model-labelled."""

import json

Fields = dict[str, object]


def exact_match(completions: list[str], answer: list[Fields], **_: object) -> list[float]:
    """Give 1 where a reply has exactly the fields of the answer."""
    pairs = zip(completions, answer, strict=True)
    return [float(_fields(reply) == wanted) for reply, wanted in pairs]


def fields_right(completions: list[str], answer: list[Fields], **_: object) -> list[float]:
    """Give the share of fields that are right, so that a near miss earns something."""
    rewards = []
    for reply, wanted in zip(completions, answer, strict=True):
        given = _fields(reply)
        right = [name for name, value in wanted.items() if given.get(name) == value]
        rewards.append(len(right) / len(wanted))
    return rewards


def _fields(reply: str) -> Fields:
    """Return the JSON object that the reply is, or an empty one."""
    try:
        value = json.loads(reply)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
