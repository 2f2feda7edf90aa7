"""A job's table: a prompt in each row, and whatever else its rewards need."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.calls import as_text, read_chat
from guessgym.data.hub import hub_rows
from guessgym.data.splits import grouped, shuffled
from guessgym.data.tables import Row, column_key, read_table
from guessgym.data.tables.columns import Columns
from guessgym.errors import InputError, first_few, unknown, warn
from guessgym.game import digest
from guessgym.task import Example, Messages

_PROMPTS = ("prompt", "question")
_ANSWERS = ("answer", "solution", "expected", "ground_truth", "target", "completion", "label")
_TYPED = (".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)?")
_CHAT_IN_A_CELL = re.compile(r'\[\s*\{\s*"(role|content)"')
_MOST_HELD_OUT = 200
_STRAY_CELLS = 0.2  # of a column; so few that are no numbers are probably slips


class Question(NamedTuple):
    """The `data` of a job's example."""

    messages: Messages
    is_chat: bool
    columns: dict[str, Any]  # as the file spells and types them


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def read_splits(
    dataset: str, eval_dataset: str | None, prompt_column: str | None, needed: Mapping[str, str]
) -> tuple[list[Example], list[Example]]:
    """No prompt is on both sides. `needed` are columns, each with the reward that reads it."""
    train = _examples(dataset, "train", prompt_column, needed)
    if not eval_dataset:
        same_prompt = shuffled(grouped(train, _cluster), 0)
        if len(same_prompt) < 2:
            raise InputError(f"{dataset}: one prompt cannot be split. Add rows, or --eval_dataset.")
        held_out: list[Example] = []
        while len(same_prompt) > 1 and len(held_out) < min(max(len(train) // 5, 1), _MOST_HELD_OUT):
            held_out += same_prompt.pop()
        held_out, seen = held_out[:_MOST_HELD_OUT], set(map(_cluster, held_out))
    else:
        held_out = _examples(eval_dataset, "test", prompt_column, needed)
        seen = set(map(_cluster, held_out))
        if both := [example.where for example in train if _cluster(example) in seen]:
            warn(
                f"{len(both)} train rows have a prompt of {eval_dataset}: {first_few(both, 3)}. "
                "New runs leave them out."
            )
    return [example for example in train if _cluster(example) not in seen], held_out


def chat_in(row: Row, *names: str) -> Messages | None:
    """None if the cell is plain text."""
    value = row.value(*names)
    if isinstance(value, str) and _CHAT_IN_A_CELL.match(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{row.where}: the chat in {names[0]!r} is broken JSON ({error})."
            ) from None
    return read_chat(value, row.where) if isinstance(value, list | dict) else None


def _examples(
    name: str, split: str, prompt_column: str | None, needed: Mapping[str, str]
) -> list[Example]:
    prompts = [prompt_column] if prompt_column else _PROMPTS
    if is_hub_id(name):
        rows = hub_rows(name, split, "its file")
        if (wanted := Columns([prompts])).missing(rows[0].written):
            raise wanted.error(name, rows[0].written)
    else:
        rows = read_table(Path(name).expanduser(), [prompts])
    spellings = {column_key(written): written for row in rows for written in row.written}
    columns = {written: [row.value(key) for row in rows] for key, written in spellings.items()}
    if not is_hub_id(name) and Path(name).suffix.lower() not in _TYPED:
        columns = {written: _typed(written, cells, rows) for written, cells in columns.items()}
    for column in (column for column in needed if column not in columns):
        raise InputError(
            f"{name}: the reward {needed[column]} cannot be called. "
            f"{unknown('column', column, columns)}"
        )
    prompts = [p for p in prompts if column_key(p) in spellings]  # so that errors name its own
    answers = [*_ANSWERS, *(c for c in needed if column_key(c) not in map(column_key, prompts))]
    examples, prefix = [], "row" if split == "train" else "eval-row"
    for number, row in enumerate(rows):
        chat, answer = chat_in(row, *prompts), row.value(*answers)
        messages = chat or [{"role": "user", "content": row.required(*prompts)}]
        if messages[-1]["role"] == "assistant":
            raise InputError(f"{row.where}: the prompt ends with the assistant's own turn.")
        data = Question(messages, bool(chat), {n: cells[number] for n, cells in columns.items()})
        key = " ".join(as_text([[m["role"], m["content"]] for m in messages]).split()).casefold()
        text, gold = messages[-1]["content"], "" if answer is None else as_text(answer)
        group = digest(key)[:16]
        examples.append(
            Example(f"{prefix}-{number + 1}", text, gold, group=group, data=data, where=row.where)
        )
    return examples


def _cluster(example: Example) -> str:
    return example.cluster


def _typed(column: str, cells: list[Any], rows: Sequence[Row]) -> list[Any]:
    """Numbers, if every cell is one."""
    numbers = list(map(_number, cells))
    others = [row.where for row, number in zip(rows, numbers, strict=True) if number is None]
    if 0 < len(others) <= _STRAY_CELLS * len(cells):
        warn(f"{first_few(others, 3)}: {column!r} is no plain number, so the whole column is text.")
    return cells if others else numbers


def _number(cell: Any) -> float | None:
    """If it reads back as it was written: 12, but not 007."""
    try:
        number = json.loads(cell.strip())
    except (ValueError, AttributeError, RecursionError):
        return None
    exact = type(number) is int or (type(number) is float and math.isfinite(number))
    return number if exact and str(number) == cell.strip() else None
