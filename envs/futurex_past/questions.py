"""Read FutureX rows of either schema as questions, without their own answer instructions."""

import re
from dataclasses import dataclass

from futurex_past.answers import item_texts, list_items
from guessgym.data.tables import Row
from guessgym.errors import InputError

GOLD_COLUMNS = ("ground_truth", "answer")
TEXT_COLUMNS = ("prompt", "question", "title")
_PREAMBLE = 'The event to be predicted: "'
_LEVELS = ("all", "1", "2", "3", "4")
_INSTRUCTIONS_START = "IMPORTANT: Your final answer"
_TWO_WAY = re.compile(r"\\boxed\{([^{}\n]+)\} or \\boxed\{([^{}\n]+)\}")


@dataclass(frozen=True, slots=True)
class Question:
    """A question as the model is asked it, with its gold answer."""

    id: str
    text: str
    level: str
    gold: list[str]
    options: dict[str, str]  # by label; empty unless it is multiple choice
    alternatives: tuple[str, ...]  # such as Yes and No, which have no labels


def read_question(row: Row) -> Question:
    """Return the row's question, with its options listed in one form whatever the schema."""
    prompt = row.text("prompt") or row.required("question", "title")
    event, _, instructions = prompt.partition(_INSTRUCTIONS_START)
    event_lines, options = _split_off_options(_event_lines(event))
    options = _options_column(row) or options

    lines = ["\n".join(event_lines).strip() or row.required("question", "title")]
    alternatives: tuple[str, ...] = ()
    two_way = _TWO_WAY.search(instructions or prompt)
    if options:
        lines += [f"{label}. {text}" for label, text in options.items()]
        lines.append("Give the label of every correct option, separated by commas.")
    elif two_way:
        alternatives = two_way.groups()
        lines.append(f"Answer {' or '.join(alternatives)}.")

    level = row.text("level") or "all"
    if level not in _LEVELS:
        raise InputError(f"{row.where}: the level {level!r} is not 1, 2, 3 or 4.")
    return Question(
        id=row.text("id", "question_id"),
        text="\n".join(lines),
        level=level,
        gold=_items(row, *GOLD_COLUMNS),
        options=options,
        alternatives=alternatives,
    )


def _event_lines(event: str) -> list[str]:
    """Return the lines of the event, without the preamble or any that ask for a boxed answer."""
    if _PREAMBLE in event:
        quoted = event.partition(_PREAMBLE)[2]
        event = quoted.rstrip().removesuffix('"')
    return [line for line in event.split("\n") if "\\boxed" not in line]


def _options_column(row: Row) -> dict[str, str]:
    """Return the options of the `options` column by label, and label them if they have none."""
    listed = _items(row, "options")
    if len(listed) < 2:
        return {}
    _, labelled = _split_off_options(listed)
    return labelled or {_label_at(index): text for index, text in enumerate(listed)}


def _items(row: Row, *names: str) -> list[str]:
    """Return the items of a cell that holds a list, or a list written as text."""
    value = row.value(*names)
    if isinstance(value, list):
        return item_texts(value)
    return list_items(row.text(*names))


def _split_off_options(lines: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the lines that are no options, and the options by label. One alone is no option."""
    others: list[str] = []
    options: dict[str, str] = {}
    for line in lines:
        label = _label_at(len(options))
        unindented = line.lstrip(" ")
        if unindented.startswith(f"{label}. "):
            options[label] = unindented.removeprefix(f"{label}.").strip()
        else:
            others.append(line)
    if len(options) < 2:
        return lines, {}
    return others, options


def _label_at(index: int) -> str:
    """Return A, B and so on. Past Z, the data goes on in the order of characters."""
    return chr(ord("A") + index)
