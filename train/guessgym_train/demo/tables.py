"""The part of the label page that takes a table, and gives it back with a guess for each row."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gradio

from guessgym.errors import InputError
from guessgym_train.demo.events import Updates, collecting_warnings, handle
from guessgym_train.demo.markup import notice, render
from guessgym_train.predict.guesser import Guesser
from guessgym_train.predict.tables import check_output, read_sheet, write_predictions
from guessgym_train.runs.card import Card

_COLUMN = "Column to label"
_ENCODING = "Encoding"
_AGAIN = "Label it again"


class TableForm:
    """Its drop zone is emptied after each table, since a full one ignores what is dropped on it."""

    def __init__(self, guesser: Guesser, card: Card, scratch: Path) -> None:
        self._guesser = guesser
        self._card = card
        self._scratch = scratch

    def lay_out(self) -> None:
        """Add the form's components and their events."""
        about = "Drop a CSV, xlsx, JSONL or Parquet file, and get it back with a guess in each row."
        gradio.HTML(render("paragraphs.html", title="Label a table", paragraphs=[about]))
        self._table = gradio.State(None)  # The path of the one that was dropped last.
        self._used = gradio.State(None)  # The options with which it was labelled.
        self._drop_zone = gradio.File(label="Table", height=130, elem_id="table")
        self._outcome = gradio.HTML(notice(), elem_id="labelled")
        self._download = gradio.File(label="Download", interactive=False, visible=False)
        with gradio.Row():
            self._column = gradio.Textbox(
                label=_COLUMN, placeholder=self._card.text_column or "text", max_lines=1
            )
            self._encoding = gradio.Textbox(label=_ENCODING, placeholder="UTF-8", max_lines=1)
        least = gradio.Slider(
            minimum=0,
            maximum=1,
            value=0,
            step=0.01,
            label="Least confidence",
            info="A row with less gets no guess.",
            visible=bool(self._card.calibration),
        )
        again = gradio.Button(_AGAIN)

        options = [self._column, self._encoding, least]
        outputs = [self._table, self._drop_zone, self._outcome, self._download]
        outputs += [self._used, self._column, self._encoding]
        dropped = [self._drop_zone, self._table, *options]
        handle([self._drop_zone.upload], self._take, dropped, outputs)
        asking = [again.click, self._column.submit, self._encoding.submit]
        handle(asking, self._label, [self._table, *options], outputs)
        changing = [self._column.input, self._encoding.input, least.change]
        handle(changing, self._withdraw, [self._used, *options], outputs)

    def _take(
        self, file: str, earlier: Path | None, column: str, encoding: str, least: float
    ) -> Iterator[Updates]:
        """Label a table that was just dropped."""
        table = Path(file)
        if earlier:  # The other table's encoding or column number could silently misread this one.
            column = ""
            encoding = ""
        yield {
            self._table: table,
            self._drop_zone: None,
            self._column: column,
            self._encoding: encoding,
        }
        yield from self._label(table, column, encoding, least)

    def _label(
        self, table: Path | None, column: str, encoding: str, least: float
    ) -> Iterator[Updates]:
        if table is None:
            yield self._showing("Drop a table first.")
            return
        yield self._showing(f"Labelling {table.name}…") | {self._used: (column, encoding, least)}

        suffix = ".xlsx" if table.suffix.lower() == ".xlsx" else ".csv"
        out = Path(tempfile.mkdtemp(dir=self._scratch), f"{table.stem}-predictions{suffix}")
        with collecting_warnings() as warned:
            try:
                sheet = read_sheet(
                    table, self._card, column.strip() or None, encoding.strip() or None
                )
                check_output(sheet, self._card, out)
                write_predictions(self._guesser, sheet, out, least)
                outcome = f"{table.name}, {sheet.outcome()}"
            except InputError as error:
                outcome = str(error)
        sentences = [_for_the_page(said, table, out) for said in (outcome, *warned)]
        yield self._showing(*sentences, download=out if out.exists() else None)

    def _withdraw(
        self, used: tuple[str, str, float] | None, column: str, encoding: str, least: float
    ) -> Updates:
        """Take away a download that was made with other options."""
        # The event of the last letter may come after that of Enter, and then nothing has changed.
        if used in (None, (column, encoding, least)):
            return {self._download: gradio.skip()}
        return self._showing(f"Press “{_AGAIN}” to use these options.")

    def _showing(self, *sentences: str, download: Path | None = None) -> Updates:
        file = str(download) if download else None
        return {
            self._outcome: notice(*sentences),
            self._download: gradio.update(value=file, visible=bool(file)),
        }


def _for_the_page(message: str, table: Path, out: Path) -> str:
    """Reword a message that was written for the command line, so that the page can follow it."""
    message = message.replace(str(table), table.name).replace(str(out), out.name)
    message = re.sub(r"with --encoding.*", f"under “{_ENCODING}”, and press “{_AGAIN}”.", message)
    if re.search(r": no column .*\. Found: ", message):
        found, _, _ = message.partition(" If the file has no header")
        return (
            f"{found} Type the name of the one with the texts under “{_COLUMN}”, and press "
            f"“{_AGAIN}”. If these are not names but your first row, type the column's number."
        )
    return message
