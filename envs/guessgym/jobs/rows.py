"""A job's table: a prompt in each row, and whatever else its rewards need."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from guessgym.calls import as_text, read_chat
from guessgym.data.copies import SYSTEM_ROLES, chat_fingerprint
from guessgym.data.hub import hub_rows
from guessgym.data.splits import hold_out, in_bulk
from guessgym.data.tables import Columns, Row, column_key, stream_rows
from guessgym.errors import InputError, unknown
from guessgym.jobs.numbers import typed_column
from guessgym.task import Example, Messages, fingerprints_of, named_by_content, separate_copies

_PROMPTS = ("prompt", "question")
_ANSWERS = ("answer", "solution", "expected", "ground_truth", "target", "completion", "label")
_TYPED_BY_THE_USER = (".json", ".jsonl", ".ndjson", ".parquet")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)?")
_CHAT_IN_A_CELL = re.compile(r'\[\s*\{\s*"(role|content)"')
_FENCE = "```"  # closes a table that was copied from a chat
_MOST_HELD_OUT = 200


class Question(NamedTuple):
    """The `data` of a job's example."""

    messages: Messages
    is_chat: bool
    columns: dict[str, Any]  # as the file spells and types them


def is_hub_id(name: str) -> bool:
    """Tell whether the name is that of a data set on the hub, and not of a file."""
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


@in_bulk()
def read_splits(
    dataset: str,
    eval_dataset: str | None,
    prompt_column: str | None,
    needed: Mapping[str, str],
    encoding: str | None = None,
) -> tuple[list[Example], list[Example]]:
    """Return a job's train and eval examples. No prompt, or copy of one, is on both sides.

    `needed` are the columns that must exist, each with the reward that reads it.
    """
    examples = read_examples(dataset, "train", prompt_column, needed, encoding)
    if eval_dataset:
        held_out = read_examples(eval_dataset, "test", prompt_column, needed, encoding)
        train, _ = separate_copies(examples, held_out)
    else:
        size = min(max(len(examples) // 5, 1), _MOST_HELD_OUT)
        train, held_out = hold_out(examples, size, 0, fingerprints_of)
        if not held_out:
            raise InputError(f"{dataset}: one prompt cannot be split. Add rows, or --eval_dataset.")
        held_out = held_out[:_MOST_HELD_OUT]
        train.sort(key=lambda example: example.position)
    return train, named_by_content(held_out, lambda example: as_text(example.data.messages))


def read_examples(
    name: str,
    hub_split: str,
    prompt_column: str | None,
    needed: Mapping[str, str],
    encoding: str | None = None,
) -> list[Example]:
    """Return an example for each row of a file, or of one split of a data set on the hub."""
    prompts = [prompt_column] if prompt_column else list(_PROMPTS)
    from_hub = is_hub_id(name)
    rows = _hub_rows(name, hub_split, prompts) if from_hub else _file_rows(name, prompts, encoding)
    is_spreadsheet = not from_hub and Path(name).suffix.lower() not in _TYPED_BY_THE_USER
    if is_spreadsheet and len(rows) > 1 and rows[-1].value(*prompts) == _FENCE:
        rows.pop()
    columns = _columns(name, rows, needed, is_spreadsheet)

    present = set(map(column_key, columns))
    prompts = [column for column in prompts if column_key(column) in present]  # errors name these
    prompt_keys = set(map(column_key, prompts))
    answers = [*_ANSWERS, *(column for column in needed if column_key(column) not in prompt_keys)]
    examples = []
    for index, row in enumerate(rows):
        cells = {column: values[index] for column, values in columns.items()}
        question = _question(row, prompts, cells)
        answer = row.value(*answers)
        example = Example(
            f"row-{index + 1}",
            question.messages[-1]["content"],
            "" if answer is None else as_text(answer),
            data=question,
            where=row.where,
            position=index + 1,
        )
        examples.append(example)
    return with_fingerprints(examples)


def with_fingerprints(examples: Sequence[Example]) -> list[Example]:
    """Give the examples of one table the fingerprints of their prompts.

    Rows that differ only in their system message are copies, unless the table plainly asks its
    questions there: it has at least twice as many different system messages as prompts without.
    """
    chats = [example.data.messages for example in examples]
    bare = [chat_fingerprint(chat) for chat in chats]
    whole = [chat_fingerprint(chat, with_system=True) for chat in chats]
    system_messages = {
        as_text(chat[0]["content"]) for chat in chats if chat[0]["role"] in SYSTEM_ROLES
    }
    asks_in_system_message = len(system_messages) >= 2 * len(set(bare))

    marked = []
    for example, without_system, with_system in zip(examples, bare, whole, strict=True):
        fingerprints: tuple[str, ...] = (without_system, with_system)
        if asks_in_system_message or without_system == with_system:
            fingerprints = (with_system,)
        marked.append(replace(example, group=fingerprints[0], fingerprints=fingerprints))
    return marked


def chat_in(row: Row, *names: str) -> Messages | None:
    """Return the chat in the row's cell, or None if the cell is plain text."""
    value = row.value(*names)
    if isinstance(value, str) and _CHAT_IN_A_CELL.match(value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{row.where}: the chat in {names[0]!r} is broken JSON ({error})."
            ) from None
    return read_chat(value, row.where) if isinstance(value, list | dict) else None


def _hub_rows(name: str, split: str, prompts: Sequence[str]) -> list[Row]:
    rows = hub_rows(name, split, "its file")
    wanted = Columns([prompts])
    if wanted.missing(rows[0].written):
        raise wanted.error(name, rows[0].written)
    return rows


def _file_rows(name: str, prompts: Sequence[str], encoding: str | None) -> list[Row]:
    return list(stream_rows(Path(name).expanduser(), Columns([prompts]), encoding))


def _columns(
    name: str, rows: Sequence[Row], needed: Mapping[str, str], is_spreadsheet: bool
) -> dict[str, list[Any]]:
    """Return each column's cells under the file's name for it, and under the rewards' names."""
    spellings = {column_key(written): written for row in rows for written in row.written}
    places = [row.where for row in rows]
    columns = {}
    for key, written in spellings.items():
        cells = [row.value(key) for row in rows]
        columns[written] = typed_column(written, cells, places) if is_spreadsheet else cells
    for column, reward in needed.items():
        if column_key(column) not in spellings:
            raise InputError(
                f"{name}: the reward {reward} cannot be called. "
                f"{unknown('column', column, spellings.values())}"
            )
        columns[column] = columns[spellings[column_key(column)]]
    return columns


def _question(row: Row, prompts: Sequence[str], cells: dict[str, Any]) -> Question:
    chat = chat_in(row, *prompts)
    messages = chat or [{"role": "user", "content": row.required(*prompts)}]
    if messages[-1]["role"] == "assistant":
        raise InputError(f"{row.where}: the prompt ends with the assistant's own turn.")
    return Question(messages, bool(chat), cells)
