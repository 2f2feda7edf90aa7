"""Tell spam from wanted messages."""

from dataclasses import replace
from pathlib import Path

from pydantic import Field

from guessgym.data.copies import fingerprint
from guessgym.data.hub import hub_rows
from guessgym.data.labels import LabelSet
from guessgym.data.splits import capped
from guessgym.data.tables import SUFFIXES, Columns, Row, stream_rows
from guessgym.errors import InputError, first_few, warn
from guessgym.label_task import LabelTask, labelled, labelled_example
from guessgym.task import Example, PathText, TaskConfig, named_by_content

_TEXT_COLUMNS = ("text", "message", "sms", "body", "v2")
_LABEL_COLUMNS = ("label", "category", "class", "spam", "v1")
_SPLITS = ("train", "test")
_EVAL_SHARE = 0.2  # of a single file
_FILE_LABELS = LabelSet([("spam", ["1", "true"], ""), ("not_spam", ["ham", "0", "false"], "")])


class SpamDetectionConfig(TaskConfig):
    """The arguments of `SpamDetection`."""

    max_examples: int = Field(-1, ge=-1, description="cap on each split; -1 for all")
    dataset_name: str = Field("Deysi/spam-detection-dataset", description="data set on the hub")
    data_path: PathText | None = Field(None, description="a file, or a folder with train and test")
    seed: int = Field(42, description="split and shuffle")
    max_chars: int = Field(2000, ge=1, description="longer texts are cut")
    encoding: str | None = Field(None, description="of text files, such as iso8859-2")


class SpamDetection(LabelTask[SpamDetectionConfig]):
    """Tell spam from wanted messages."""

    config_class = SpamDetectionConfig
    weights = {"exact_match": 0.8, "format_valid": 0.2}
    format_metric = "format_valid"
    instructions = (
        "Is the message below spam? Reply <answer>spam</answer> or <answer>not_spam</answer>."
    )

    def load(self) -> tuple[list[Example], list[Example]]:
        """Read the messages, split a single file, and cap both sides."""
        config = self.config
        self.use_labels(LabelSet((name, (), "") for name in _FILE_LABELS.names))
        rows, test_rows = self._tables()
        cut = sum(len(row.text(*_TEXT_COLUMNS)) > config.max_chars for row in rows + test_rows)
        if cut:
            warn(f"Cut {cut} texts to max_chars={config.max_chars}.")
        examples = self._examples(rows, "train" if test_rows else "row")
        given_eval = self._examples(test_rows, "test")
        train, held_out = self.split_examples(examples, given_eval, _EVAL_SHARE, config.seed)
        if 0 <= config.max_examples < len(held_out):
            self.eval_size_argument = "max_examples"
        held_out = named_by_content(capped(held_out, config.max_examples))
        return capped(train, config.max_examples), held_out

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Match the guess to spam or not_spam."""
        guess, right = self.match(example, reply)
        return guess, {"exact_match": float(right), "format_valid": float(bool(guess))}

    def _tables(self) -> list[list[Row]]:
        """Return the train rows and the test rows. A single file has none of the latter."""
        config = self.config
        if not config.data_path:
            return [hub_rows(config.dataset_name, split, "data_path") for split in _SPLITS]
        path = Path(config.data_path).expanduser()
        if not path.is_dir():
            return [_read(path, config.encoding), []]
        return [
            [row for file in _split_files(path, split) for row in _read(file, config.encoding)]
            for split in _SPLITS
        ]

    def _examples(self, rows: list[Row], prefix: str) -> list[Example]:
        examples = []
        empty = []
        for position, row, written in labelled(rows, *_LABEL_COLUMNS):
            label = _label(row, written)
            text = row.text(*_TEXT_COLUMNS)[: self.config.max_chars]
            if not text:
                empty.append(row.where)
                continue
            example = labelled_example(prefix, position, text, label, "all", row.where)
            whole = row.text(*_TEXT_COLUMNS)
            if whole != text:  # the row must be known again under another max_chars
                example = replace(example, fingerprints=(fingerprint(whole), example.group))
            examples.append(example)
        if empty:
            warn(f"Skipped {len(empty)} rows with no text: {first_few(empty, 3)}.")
        return examples


def _read(file: Path, encoding: str | None) -> list[Row]:
    columns = Columns([_TEXT_COLUMNS, _LABEL_COLUMNS], _headerless_columns, text_first=True)
    return list(stream_rows(file, columns, encoding))


def _label(row: Row, written: str) -> str:
    """Return spam or not_spam, however the file writes it."""
    label = _FILE_LABELS.match(written)
    classes = row.classes(*_LABEL_COLUMNS)
    if label is None and len(classes) == 2:
        # Of two numbered classes 1 is spam, unless the name of either says otherwise.
        first, second = map(_FILE_LABELS.match, classes)
        spam = classes[0] if first == "spam" or second == "not_spam" else classes[1]
        label = "spam" if written == spam else "not_spam"
    if label is None:
        raise InputError(
            f"{row.where}: the label {written[:40]!r} is not spam, ham, not_spam, 1 or 0."
        )
    return label


def _headerless_columns(cells: list[str]) -> list[str] | None:
    """Name the columns of a file whose first row is a label and a text, in either order."""
    is_label = [_FILE_LABELS.match(cell) is not None for cell in cells if cell]
    if len(is_label) != 2 or not any(is_label):
        return None
    return ["label", "text"] if is_label[0] else ["text", "label"]


def _split_files(folder: Path, split: str) -> list[Path]:
    """Return the files below the folder whose names begin with the split's."""
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in SUFFIXES and file.name.lower().startswith(split)
    ]
    if not files:
        raise InputError(f"{folder}: no {split} file, such as {split}.csv or {split}.parquet.")
    if len({file.suffix.lower() for file in files}) > 1:
        raise InputError(f"{folder}: {split} files in several formats ({first_few(files)}).")
    return files
