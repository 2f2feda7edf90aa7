"""Labelling every row of a table, or every photo of a folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from guessgym.data.photos import name_in, photo_files
from guessgym.data.tables import Row, column_key, read_grid
from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.original import NewColumn, WholeTable
from guessgym.data.tables.writing import check_writable, distinct_names, write_table
from guessgym.errors import InputError, first_few, warn
from guessgym.terminal import progress_bar
from guessgym_train.predict.guesser import UNCALIBRATED, Guesser
from guessgym_train.runs.card import Card

_TEXT_COLUMNS = ("text", "description", "message", "sms", "body")
_PHOTO_COLUMN = "image_path"
_ADDED_COLUMNS = ["guess", "confidence"]


@dataclass
class Sheet:
    """A table to label, with each row's text or photo, and with how the labelling went."""

    table: WholeTable
    texts: list[str]
    problems: list[str] = field(default_factory=list)  # There is one for each row that failed.
    abstained: int = 0

    def outcome(self) -> str:
        """Say how many rows were guessed, left out and failed."""
        guessed = len(self.texts) - len(self.problems) - self.abstained
        failed = f" Failed: {first_few(self.problems, 3)}" if self.problems else ""
        return (
            f"{len(self.texts)} rows: {guessed} guessed, {self.abstained} left out as unsure, "
            f"{len(self.problems)} failed.{failed}"
        )


def read_sheet(source: Path, card: Card, column: str | None, encoding: str | None = None) -> Sheet:
    """Read a table, or list a folder of photos. Without a `column`, the usual ones are tried."""
    if source.is_dir() and card.takes_photos:
        files = photo_files(source)
        table = WholeTable([_PHOTO_COLUMN], [[name_in(source, file)] for file in files])
        return Sheet(table, [str(file) for file in files])

    names = [column] if column else _usual_columns(card)
    needed = names[0] if len(names) == 1 else names
    table = read_grid(source, [needed], encoding)
    texts = [_text_in(row, names) for row in table.rows]
    if card.takes_photos:
        texts = [_photo_path(name, source) for name in texts]
    return Sheet(table, texts)


def check_output(sheet: Sheet, card: Card, out: Path) -> None:
    """Refuse now what could not be written after the work."""
    # The output's encoding must have every letter of every label, so the first row tries them all.
    letters = "".join(sorted(set("".join(card.candidates))))
    labels = [letters if place == 0 else None for place in range(len(sheet.texts))]
    confidences = [0.5] * len(labels) if card.calibration else None
    check_writable(out, sheet.table, _new_columns(sheet, labels, confidences))


def write_predictions(guesser: Guesser, sheet: Sheet, out: Path, min_confidence: float) -> bool:
    """Label the sheet, and return whether `out` was written. It is not if every row failed."""
    if min_confidence and not guesser.is_calibrated:
        raise InputError(UNCALIBRATED)
    labels, confidences = _label_rows(guesser, sheet, min_confidence)
    if sheet.texts and len(sheet.problems) == len(sheet.texts):
        return False

    added = _new_columns(sheet, labels, confidences if guesser.is_calibrated else None)
    names = [column.name for column in added]
    if not set(names) <= set(_ADDED_COLUMNS):
        warn(f"The input has columns named like ours, so ours are {' and '.join(names)}.")
    write_table(out, sheet.table, added)
    return True


def _label_rows(
    guesser: Guesser, sheet: Sheet, min_confidence: float
) -> tuple[list[str | None], list[float | None]]:
    """Return each row's label and confidence, and note in the sheet which got no label."""
    labels: list[str | None] = []
    confidences: list[float | None] = []
    with progress_bar() as progress:
        bar = progress.add_task("Predicting", total=len(sheet.texts))
        for number, guess in enumerate(guesser.guesses(sheet.texts), 1):
            label = guess.label
            confidence = guess.confidence
            if guess.problem:
                sheet.problems.append(f"row {number} ({guess.problem.rstrip('.')})")
                confidence = None
            elif guess.is_unsure(min_confidence):
                sheet.abstained += 1
                label = None
            labels.append(label)
            confidences.append(None if confidence is None else round(confidence, 3))
            progress.advance(bar)
            progress.log_now_and_then(bar)
    return labels, confidences


def _new_columns(
    sheet: Sheet, labels: Sequence[str | None], confidences: Sequence[float | None] | None
) -> list[NewColumn]:
    """Return the columns to add, under names that the table does not have yet."""
    names = distinct_names([*sheet.table.header, *_ADDED_COLUMNS], column_key)
    *_, guess_name, confidence_name = names
    columns = [NewColumn(guess_name, str, labels)]
    if confidences is not None:
        columns.append(NewColumn(confidence_name, float, confidences))
    return columns


def _usual_columns(card: Card) -> list[str]:
    if card.takes_photos:
        return [_PHOTO_COLUMN]
    return list(dict.fromkeys([card.text_column or "text", *_TEXT_COLUMNS]))


def _text_in(row: Row, names: Sequence[str]) -> str:
    value = row.value(*names)
    # A list or an object fails its own row, as an empty text does.
    return "" if isinstance(value, list | dict | bytes) else cell_text(value)


def _photo_path(name: str, table: Path) -> str:
    """Return the path of a photo that a table names. An empty cell stays empty."""
    return str(table.parent / name.replace("\\", "/")) if name else ""
