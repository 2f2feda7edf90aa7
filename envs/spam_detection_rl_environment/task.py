"""Tell spam from wanted messages."""

from pathlib import Path

from pydantic import Field

from guessgym.data.hub import hub_rows
from guessgym.data.labels import LabelSet
from guessgym.data.splits import capped, shuffled
from guessgym.data.tables import SUFFIXES, Columns, Row, stream_rows
from guessgym.errors import InputError, first_few, warn
from guessgym.label_task import LabelTask, labelled, split_by_label, text_group
from guessgym.task import Example, PathText, TaskConfig

_TEXT_COLUMNS = ("text", "message", "sms", "body", "v2")
_LABEL_COLUMNS = ("label", "category", "class", "spam", "v1")
_FILE_LABELS = LabelSet([("spam", ["1", "true"], ""), ("not_spam", ["ham", "0", "false"], "")])


class SpamDetectionConfig(TaskConfig):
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
        config = self.config
        self.use_labels(LabelSet((name, (), "") for name in _FILE_LABELS.names))
        tables = self._tables()
        limit = config.max_chars
        if cut := sum(len(r.text(*_TEXT_COLUMNS)) > limit for t in tables.values() for r in t):
            warn(f"Cut {cut} texts to max_chars={limit}.")
        splits = [self._examples(rows, name) for name, rows in tables.items()]
        train, held_out = (
            splits if len(splits) == 2 else split_by_label(splits[0], 0.2, config.seed)
        )
        train = self.without_eval_texts(train, held_out)
        if 0 <= config.max_examples < len(held_out):
            self.eval_size_argument = "max_examples"
        return (
            capped(shuffled(train, config.seed), config.max_examples),
            capped(shuffled(held_out, config.seed), config.max_examples),
        )

    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        guess, right = self.match(example, reply)
        return guess, {"exact_match": float(right), "format_valid": float(bool(guess))}

    def _tables(self) -> dict[str, list[Row]]:
        config, splits = self.config, ("train", "test")
        if not config.data_path:
            return {split: hub_rows(config.dataset_name, split, "data_path") for split in splits}
        path = Path(config.data_path).expanduser()
        if not path.is_dir():
            return {"row": _read(path, config.encoding)}
        return {
            split: [r for f in _split_files(path, split) for r in _read(f, config.encoding)]
            for split in splits
        }

    def _examples(self, rows: list[Row], prefix: str) -> list[Example]:
        examples, empty = [], []
        for position, row, written in labelled(rows, *_LABEL_COLUMNS):
            label = _label(row, written)
            if text := row.text(*_TEXT_COLUMNS)[: self.config.max_chars]:
                name, group = f"{prefix}-{position}", text_group(text)
                examples.append(Example(name, text, label, group=group, where=row.where))
            else:
                empty.append(row.where)
        if empty:
            warn(f"Skipped {len(empty)} rows with no text: {first_few(empty, 3)}.")
        return examples


def _read(file: Path, encoding: str | None) -> list[Row]:
    columns = Columns([_TEXT_COLUMNS, _LABEL_COLUMNS], _headerless_columns, text_first=True)
    return list(stream_rows(file, columns, encoding))


def _label(row: Row, written: str) -> str:
    label = _FILE_LABELS.match(written)
    if label is None and len(classes := row.classes(*_LABEL_COLUMNS)) == 2:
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
    is_label = [_FILE_LABELS.match(cell) is not None for cell in cells if cell]
    if len(is_label) != 2 or not any(is_label):
        return None
    return ["label", "text"] if is_label[0] else ["text", "label"]


def _split_files(folder: Path, split: str) -> list[Path]:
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
