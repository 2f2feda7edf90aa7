"""A job's table: a prompt or a chat in each row, and whatever else its rewards need."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from guessgym.calls import as_text
from guessgym.data.hub import hub_rows, is_hub_id
from guessgym.data.splits import hold_out, in_bulk
from guessgym.data.tables import Columns, Row, column_key, stream_rows
from guessgym.errors import InputError, unknown
from guessgym.jobs.examples import ANSWER, ExampleMaker, Reading, Table, with_chats_linked
from guessgym.jobs.numbers import typed_column
from guessgym.jobs.written import CHAT_COLUMNS, PROMPT_COLUMNS
from guessgym.task import Example, fingerprints_of, named_by_content, separate_copies

_ANSWERS = (ANSWER, "solution", "expected", "ground_truth", "target", "completion", "label")
_TYPED_BY_THE_USER = (".json", ".jsonl", ".ndjson", ".parquet")
_FENCE = "```"  # closes a table that was copied from a chat
_MOST_HELD_OUT = 200


@in_bulk()
def read_splits(
    dataset: str,
    eval_dataset: str | None,
    prompt_column: str | None,
    needed: Mapping[str, str],
    encoding: str | None = None,
    reading: Reading | None = None,
) -> tuple[list[Example], list[Example]]:
    """Return a job's train and eval examples. No prompt, or copy of one, is on both sides.

    `needed` are the columns that must exist, each with the reward that reads it.
    """
    reading = reading or Reading()
    table = _read_table(dataset, "train", prompt_column, needed, encoding, reading)
    examples, common_turns = with_chats_linked(table)
    if eval_dataset:
        eval_table = _read_table(eval_dataset, "test", prompt_column, needed, encoding, reading)
        held_out = _in_order(*with_chats_linked(eval_table))
        train, _ = separate_copies(_in_order(examples, common_turns), held_out)
    else:
        size = min(max(len(examples) // 5, 1), _MOST_HELD_OUT)
        train, held_out = hold_out(examples, size, 0, fingerprints_of)
        if not held_out:
            raise InputError(
                f"{dataset}: one prompt cannot be split, nor one chat. Add rows, or --eval_dataset."
            )
        held_out = held_out[:_MOST_HELD_OUT]
        train = _in_order(train, separate_copies(common_turns, held_out)[0])
    return train, named_by_content(held_out, lambda example: as_text(example.data.messages))


def read_examples(
    name: str,
    hub_split: str,
    prompt_column: str | None,
    needed: Mapping[str, str],
    encoding: str | None = None,
) -> list[Example]:
    """Return the examples of a file, or of one split of a data set on the hub."""
    return _read_table(name, hub_split, prompt_column, needed, encoding, Reading()).examples


def _read_table(
    name: str,
    hub_split: str,
    prompt_column: str | None,
    needed: Mapping[str, str],
    encoding: str | None,
    reading: Reading,
) -> Table:
    prompts = [prompt_column] if prompt_column else [*PROMPT_COLUMNS, *CHAT_COLUMNS]
    from_hub = is_hub_id(name)
    rows = _hub_rows(name, hub_split, prompts) if from_hub else _file_rows(name, prompts, encoding)
    is_spreadsheet = not from_hub and Path(name).suffix.lower() not in _TYPED_BY_THE_USER
    if is_spreadsheet and len(rows) > 1 and rows[-1].value(*prompts) == _FENCE:
        rows.pop()
    columns = _columns(name, rows, needed, is_spreadsheet)

    present = set(map(column_key, columns))
    prompts = [column for column in prompts if column_key(column) in present]  # errors name these
    not_answers = {*map(column_key, prompts), "system", "tools"}
    answers = [*_ANSWERS, *(column for column in needed if column_key(column) not in not_answers)]
    maker = ExampleMaker(prompts, answers, reading)
    for index, row in enumerate(rows):
        maker.add(index + 1, row, {column: values[index] for column, values in columns.items()})
    table = maker.finish()
    if not table.examples:
        raise InputError(f"{name}: no chat has a turn of the assistant that can be learned.")
    return table


def _in_order(examples: Sequence[Example], others: Sequence[Example]) -> list[Example]:
    return sorted([*examples, *others], key=lambda example: example.position)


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
    has_chats = not spellings.keys().isdisjoint(CHAT_COLUMNS)
    for column, reward in needed.items():
        if column_key(column) in spellings:
            columns[column] = columns[spellings[column_key(column)]]
        elif not (column == ANSWER and has_chats):  # A chat's own turn is its answer.
            raise InputError(
                f"{name}: the reward {reward} cannot be called. "
                f"{unknown('column', column, spellings.values())}"
            )
    return columns
