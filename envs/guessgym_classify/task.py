"""Choose the label of a text from the user's own file."""

import copy
import re
import sys
from typing import NamedTuple, Self

from pydantic import ConfigDict, Field

from guessgym.data.labels import LabelSet, fold, spelling_key
from guessgym.data.tables import Columns, stream_rows
from guessgym.errors import InputError, unknown, warn
from guessgym.label_task import LevelledLabelTask, LevelRewards, labelled, labelled_example
from guessgym.task import Example, PathText, TaskConfig, named_by_content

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


class ClassifyConfig(TaskConfig):
    """The arguments of `Classify`."""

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
        """Read the files, and hold rows out unless there is an eval file."""
        config = self.config
        if not config.data_path:
            raise InputError("Classify-v0 needs data_path: a file with a text and a label column.")
        train, held_out = self._read_examples()
        self.instructions = self._instructions()
        self.multipliers = config.level_rewards or {}
        levels = {example.level for example in train + held_out}
        for level in self.multipliers:
            if level not in levels:
                raise unknown("level in level_rewards", level, levels)
        if not held_out:
            self.eval_size_argument = "test_size"
        train, held_out = self.split_examples(train, held_out, config.test_size, config.seed)
        return train, named_by_content(held_out)

    def leak(self, example: Example) -> str | None:
        """Return the label if the text has it as a whole word of three letters or more."""
        label = fold(example.answer)
        if len(label) > 2 and re.search(rf"(?<!\w){re.escape(label)}(?!\w)", fold(example.text)):
            return example.answer
        return None

    def without_listed_labels(self) -> Self:
        """Return the task as `include_labels=False` gives it, without reading the file again."""
        task = copy.copy(self)
        task.config = self.config.model_copy(update={"include_labels": False})
        task.instructions = task._instructions()
        return task

    def _instructions(self) -> str:
        opening = self.config.instructions or "Choose the label that fits the text."
        listing = f"Labels: {', '.join(self.candidates)}.\n" if self.config.include_labels else ""
        return f"{opening}\n{listing}Reply as {self.reply('label')}."

    def _read_examples(self) -> tuple[list[Example], list[Example]]:
        """Return the examples of the data file and of the eval file, and set the labels."""
        config = self.config
        train = self._read(config.data_path)
        held_out = self._read(config.eval_path) if config.eval_path else []
        labels = ((entry.label, (), entry.where) for entry in train + held_out)
        self.use_labels(LabelSet(labels, spelling_key))
        return self._examples(train, "row"), self._examples(held_out, "eval-row")

    def _read(self, path: str) -> list[_Entry]:
        """Read the rows of one file that have a label."""
        config = self.config
        wanted = (config.text_column, config.label_column, config.level_column)
        names = [name for name in wanted if name]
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
        """Turn entries into examples, emptying the list so that a large file is not held twice."""
        examples = []
        while entries:
            position, text, label, level, where = entries.pop()
            answer = self.labels[label]
            examples.append(labelled_example(prefix, position, text, answer, level, where))
        return examples[::-1]
