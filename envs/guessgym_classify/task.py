"""Choose the label of a text from the user's own file."""

import re
import sys
from typing import NamedTuple

from pydantic import ConfigDict, Field

from guessgym.data.labels import LabelSet, fold, spelling_key
from guessgym.data.splits import shuffled
from guessgym.data.tables import Columns, stream_rows
from guessgym.errors import InputError, unknown, warn
from guessgym.label_task import (
    LevelledLabelTask,
    LevelRewards,
    SplitConfig,
    labelled,
    split_by_label,
    text_group,
)
from guessgym.task import Example, PathText

_HEADERLESS_HINT = (
    "Set text_column and label_column; if the file has no header, to the columns' numbers, "
    'such as text_column="2", label_column="1".'
)


class _Entry(NamedTuple):
    """The little that is kept of a row until all labels are known."""

    position: int
    text: str
    label: str
    level: str
    where: str


class ClassifyConfig(SplitConfig):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # levels are often 1, 2, 3

    data_path: PathText = Field("", description="the labelled file (needed)")
    text_column: str = Field("text", description="name or number of the texts' column")
    label_column: str = Field("label", description="name or number of the labels' column")
    level_column: str | None = Field(None, description="column of the levels")
    level_rewards: LevelRewards = Field(None, description="level to multiplier")
    instructions: str | None = Field(None, description="opening sentence of the prompt")
    eval_path: PathText | None = Field(None, description="a separate eval file")
    test_size: float = Field(0.2, gt=0, lt=1, description="share held out without an eval file")
    seed: int = Field(42, description="split and shuffle")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")
    include_labels: bool = Field(True, description="list the labels in the prompt")


class Classify(LevelledLabelTask[ClassifyConfig]):
    """Choose the label of a text, from any labelled file."""

    config_class = ClassifyConfig
    natural_leak_share = 0.2  # a text about sport may say "sport"

    def load(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        if not config.data_path:
            raise InputError("Classify-v0 needs data_path: a file with a text and a label column.")
        train, held_out = self._read_examples()
        self._write_instructions()
        self.multipliers = config.level_rewards or {}
        levels = {example.level for example in train + held_out}
        for level in self.multipliers:
            if level not in levels:
                raise unknown("level in level_rewards", level, levels)
        if not held_out:
            self.eval_size_argument = "test_size"
            train, held_out = split_by_label(
                train, config.test_size, config.seed, config.stable_split
            )
        train = self.without_eval_texts(train, held_out)
        return shuffled(train, config.seed), shuffled(held_out, config.seed)

    def leak(self, example: Example) -> str | None:
        label = fold(example.answer)
        named = len(label) > 2 and re.search(
            rf"(?<!\w){re.escape(label)}(?!\w)", fold(example.text)
        )
        return example.answer if named else None

    def _leave_labels_out(self) -> None:
        """For `--fit_to_data`, which knows whether to only once the file is read."""
        self.config = self.config.model_copy(update={"include_labels": False})
        self._write_instructions()

    def _write_instructions(self) -> None:
        listing = f"Labels: {', '.join(self.candidates)}.\n" if self.config.include_labels else ""
        self.instructions = (
            f"{self.config.instructions or 'Choose the label that fits the text.'}\n"
            f"{listing}Reply as {self.reply('label')}."
        )

    def _read_examples(self) -> tuple[list[Example], list[Example]]:
        config = self.config
        train = self._read(config.data_path)
        held_out = self._read(config.eval_path) if config.eval_path else []
        self.use_labels(LabelSet(((e.label, (), e.where) for e in train + held_out), spelling_key))
        return self._examples(train, "row"), self._examples(held_out, "eval-row")

    def _read(self, path: str) -> list[_Entry]:
        config = self.config
        names = [c for c in (config.text_column, config.label_column, config.level_column) if c]
        columns = Columns(names, text_first=True, hint=_HEADERLESS_HINT)
        rows = stream_rows(path, columns, config.encoding)
        entries = [
            _Entry(
                position,
                row.required(config.text_column),
                sys.intern(label),
                sys.intern(row.required(config.level_column)) if config.level_column else "all",
                row.where,
            )
            for position, row, label in labelled(rows, config.label_column)
        ]
        first = entries[0]
        if columns.numbers and all(entry.label != first.label for entry in entries[1:]):
            warn(
                f"{first.where}: no other row has the label {first.label!r}. If this is a header, "
                "give the columns by name."
            )
        return entries

    def _examples(self, entries: list[_Entry], prefix: str) -> list[Example]:
        """Empties `entries` on the way, so that a large file is not held twice."""
        examples = []
        while entries:
            at, text, label, level, where = entries.pop()
            answer, group = self.labels[label], text_group(text)
            examples.append(Example(f"{prefix}-{at}", text, answer, level, group, None, where))
        return examples[::-1]
