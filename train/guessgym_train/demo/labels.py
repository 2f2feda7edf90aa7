"""The page of a run with labels: one text or photo, or a whole table."""

import re
import tempfile
import warnings
from pathlib import Path
from typing import Any

import gradio

from guessgym.errors import DataWarning, InputError
from guessgym_train.predict.guesser import UNCALIBRATED, Guesser
from guessgym_train.predict.tables import check_output, read_sheet, write_predictions
from guessgym_train.runs.card import Card

_ONE_AT_A_TIME = {"concurrency_id": "model"}


def add_labelling(run: str, card: Card, device: str | None, scratch: Path) -> None:
    guesser = Guesser.load(run, device)

    def rank(subject: str | None) -> tuple[dict[str, float] | None, str]:
        [guess] = guesser._stream([subject])
        if guess.problem:
            return None, guess.problem
        said = f"{guess.confidence:.0%}. {'' if card.calibration else UNCALIBRATED}"
        # A ranking among the labels alone would be sure of a text that fits none.
        scaled = guess.probabilities * min(guess.confidence / guess.probabilities.max(), 1)
        return dict(zip(guesser.labels, scaled.tolist(), strict=True)), said

    def label_table(file: str | None, column: str, least: float) -> tuple[str | None, str]:
        if not file:
            return None, "Drop a table first."
        suffix = ".xlsx" if file.lower().endswith(".xlsx") else ".csv"
        out = Path(tempfile.mkdtemp(dir=scratch), f"predictions{suffix}")
        with warnings.catch_warnings(record=True, action="always", category=DataWarning) as caught:
            try:
                sheet = read_sheet(Path(file), card, column.strip() or None)
                check_output(sheet, card, out)
                written, said = write_predictions(guesser, sheet, out, least), sheet.outcome()
            except InputError as error:
                written, said = False, str(error)
        said = "\n".join([said, *(str(w.message) for w in caught if w.category is DataWarning)])
        said = re.sub(r"--(text-)?column", "“Column to label”", said.replace(file, Path(file).name))
        return str(out) if written else None, said.replace(str(out), out.name)

    with gradio.Row():
        with gradio.Column():
            subject: Any
            if card.takes_photos:  # as a file, since Gradio's own reader knows fewer formats
                subject = gradio.File(label="Photo")
                triggers = [subject.upload]
            else:
                subject = gradio.Textbox(label="Text")
                triggers = [subject.submit, gradio.Button("Guess", variant="primary").click]
            confidence = gradio.Textbox(label="Confidence", interactive=False)
        guesses = gradio.Label(label="Guesses", num_top_classes=5)
    gradio.on(triggers, rank, subject, [guesses, confidence], **_ONE_AT_A_TIME)
    if card.takes_photos:
        return
    with gradio.Row():
        with gradio.Column():
            table = gradio.File(label="Table", height=140)
            column = gradio.Textbox(label="Column to label", placeholder=card.text_column or "text")
            least = gradio.Slider(0, 1, 0, step=0.01, label="Least confidence")
            go = gradio.Button("Label every row")
        with gradio.Column():
            results = [gradio.File(label="Predictions"), gradio.Textbox(label="Outcome")]
    inputs = [table, column, least]
    gradio.on([table.upload, go.click], label_table, inputs, results, **_ONE_AT_A_TIME)
    outdating = [least.change, column.input, table.clear]
    gradio.on(
        outdating, lambda: (None, "Press “Label every row”."), None, results, **_ONE_AT_A_TIME
    )
