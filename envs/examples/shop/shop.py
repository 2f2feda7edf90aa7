"""A shop's two look-up tools, and a reward. Its catalogue and questions are model-labelled."""

import csv
from pathlib import Path

Messages = list[dict[str, str]]

_LINES = Path(__file__).with_name("catalogue.csv").read_text("utf-8").splitlines()
_CATALOGUE = {row["item"]: row for row in csv.DictReader(_LINES)}


def price(item: str) -> int:
    """The price of an item.

    Args:
        item: Its name, such as lamp.
    """
    return int(_CATALOGUE[item]["price"])


def stock(item: str) -> int:
    """How many of an item are in stock.

    Args:
        item: Its name, such as lamp.
    """
    return int(_CATALOGUE[item]["stock"])


def correct(completions: list[Messages], answer: list[int], **_: object) -> list[float]:
    """Give 1 where the last message is the answer."""
    finals = [messages[-1]["content"].strip() for messages in completions]
    return [float(final == str(wanted)) for final, wanted in zip(finals, answer, strict=True)]
