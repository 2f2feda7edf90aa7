"""Labelling every row of a table, or every photo of a folder."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from guessgym.data.photos import name_in, photo_files
from guessgym.data.tables import Row, column_key, read_grid
from guessgym.data.tables.cells import cell_text
from guessgym.data.tables.original import NewColumn, WholeTable
from guessgym.data.tables.writing import check_writable, distinct_names, write_table
from guessgym.errors import first_few, warn
from guessgym.terminal import progress_bar
from guessgym_train.predict.guesser import Guesser
from guessgym_train.runs.card import Card

_TEXT_COLUMNS = ("text", "description", "message", "sms", "body")
_ADDED = ["guess", "confidence"]


@dataclass
class Sheet:
    table: WholeTable
    texts: list[str]
    problems: list[str] = field(default_factory=list)
    abstained: int = 0

    def outcome(self) -> str:
        guessed = len(self.texts) - len(self.problems) - self.abstained
        failed = f" Failed: {first_few(self.problems, 3)}" if self.problems else ""
        return (
            f"{len(self.texts)} rows: {guessed} guessed, {self.abstained} left out as unsure, "
            f"{len(self.problems)} failed.{failed}"
        )


def read_sheet(source: Path, card: Card, column: str | None, encoding: str | None = None) -> Sheet:
    if source.is_dir() and card.takes_photos:
        files = photo_files(source)
        table = WholeTable(["image_path"], [[name_in(source, file)] for file in files])
        return Sheet(table, list(map(str, files)))
    usual = ["image_path"] if card.takes_photos else [card.text_column or "text", *_TEXT_COLUMNS]
    names = [column] if column else list(dict.fromkeys(usual))
    table = read_grid(source, [names[0] if len(names) == 1 else names], encoding)
    texts = [_text(row, names) for row in table.rows]
    if card.takes_photos:
        texts = [text and str(source.parent / text.replace("\\", "/")) for text in texts]
    return Sheet(table, texts)


def check_output(sheet: Sheet, card: Card, out: Path) -> None:
    """Refuse now what could not be written after the work."""
    letters = "".join(sorted(set("".join(card.candidates))))
    guesses = [None if at else letters for at in range(len(sheet.texts))]
    check_writable(out, sheet.table, _new_columns(sheet, guesses, [0.5] * len(guesses)))


def write_predictions(guesser: Guesser, sheet: Sheet, out: Path, min_confidence: float) -> bool:
    """Whether `out` was written, which it is not if every row failed."""
    labels, confidences = [], []
    with progress_bar() as progress:
        bar = progress.add_task("Predicting", total=len(sheet.texts))
        for number, guess in enumerate(guesser._stream(sheet.texts), 1):
            if guess.problem:
                sheet.problems.append(f"row {number} ({guess.problem.rstrip('.')})")
            unsure = not guess.problem and guess.confidence < min_confidence
            sheet.abstained += unsure
            labels.append(None if unsure else guess.label)
            confidences.append(None if guess.problem else guess.confidence)
            progress.advance(bar)
            progress.log_now_and_then(bar)
    if sheet.texts and len(sheet.problems) == len(sheet.texts):
        return False
    added = _new_columns(sheet, labels, confidences)
    if (names := [column.name for column in added]) != _ADDED:
        warn(f"The input has columns named like ours, so ours are {' and '.join(names)}.")
    write_table(out, sheet.table, added)
    return True


def _new_columns(
    sheet: Sheet, labels: Sequence[str | None], confidences: Sequence[float | None]
) -> list[NewColumn]:
    guess, confidence = distinct_names([*sheet.table.header, *_ADDED], column_key)[-2:]
    return [NewColumn(guess, str, labels), NewColumn(confidence, float, confidences)]


def _text(row: Row, names: Sequence[str]) -> str:
    value = row.value(*names)
    # A list or an object fails its own row, as an empty text does.
    return "" if isinstance(value, list | dict | bytes) else cell_text(value)
