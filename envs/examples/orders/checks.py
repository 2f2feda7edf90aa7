"""Rewards for extracting an order's fields as JSON. The rows beside them are model-labelled."""

import json
from typing import Any


def exact_match(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    return [
        float(_fields(text) == wanted) for text, wanted in zip(completions, answer, strict=True)
    ]


def fields_right(completions: list[str], answer: list[Any], **_: Any) -> list[float]:
    """The share of fields that are right, so that a near miss earns something."""
    pairs = zip(map(_fields, completions), answer, strict=True)
    return [sum(got.get(n) == v for n, v in wanted.items()) / len(wanted) for got, wanted in pairs]


def _fields(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}
