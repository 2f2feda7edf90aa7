"""Reading a tool's docstring, in the Google style that TRL and transformers expect."""

import json
import re
from typing import NamedTuple

_HEADING = re.compile(r"^\s*(Args|Returns|Raises|Examples?):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(r"(?P<indent>\s*)(?P<name>\w+)(?: ?\(.*?\))?:(?P<text>.*)")
_CHOICES = re.compile(r"\s*\(choices:\s*(\[.*\])\)$", re.IGNORECASE)


class Docstring(NamedTuple):
    """What a tool does, and the description of each argument."""

    summary: str
    arguments: dict[str, str]


def read_docstring(text: str) -> Docstring:
    """Split a docstring into its summary and the entries under `Args:`."""
    summary, *headings_and_bodies = _HEADING.split(text)
    sections = dict(zip(headings_and_bodies[::2], headings_and_bodies[1::2], strict=True))
    return Docstring(summary.strip(), _read_arguments(sections.get("Args", "")))


def split_choices(description: str) -> tuple[str, list[object]]:
    """Take a closing `(choices: ["a", "b"])` off a description, and return both parts."""
    found = _CHOICES.search(description)
    if not found:
        return description, []
    try:
        choices = json.loads(found[1])
    except ValueError:
        return description, []  # they are then only words for the model to read
    return description[: found.start()], choices


def _read_arguments(section: str) -> dict[str, str]:
    """Read `name: text` entries. A line that is indented further continues its entry."""
    words: dict[str, list[str]] = {}
    name = ""
    indent = 0
    for line in section.splitlines():
        entry = _ARGUMENT.fullmatch(line)
        if entry and (not name or len(entry["indent"]) <= indent):
            name = entry["name"]
            indent = len(entry["indent"])
            words[name] = entry["text"].split()
        elif name:
            words[name] += line.split()
    return {name: " ".join(its_words) for name, its_words in words.items()}
