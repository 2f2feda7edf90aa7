"""The page of a run with labels: it guesses one text or photo, or labels a whole table."""

from pathlib import Path

import gradio
import numpy as np

from guessgym.data.images import data_url, read_square, thumbnail
from guessgym_train.demo.events import Updates, handle
from guessgym_train.demo.markup import notice, render
from guessgym_train.demo.tables import TableForm
from guessgym_train.predict.guesser import Guess, Guesser
from guessgym_train.runs.card import Card

_MOST_LABELS_SHOWN = 5
_LEAST_SHOWN = 0.005  # Less would be written as 0.00.
_FITS_NO_LABEL_BELOW = 0.1
_UNSURE_BELOW = 0.5


class LabelPage:
    """It shows a confidence as `guessgym predict` writes it, from 0 to 1."""

    def __init__(self, run: str, card: Card, device: str | None, scratch: Path) -> None:
        self._card = card
        self._guesser = Guesser.load(run, device)
        self._scratch = scratch

    def lay_out(self) -> None:
        """Add the page's components and their events."""
        if self._card.takes_photos:
            # It is taken as a file, since Gradio's own reader of images knows fewer formats.
            self._photo = gradio.File(label="Photo", height=140)
            self._guess = gradio.HTML(notice(), elem_id="guess")
            outputs = [self._guess, self._photo]
            handle([self._photo.upload], self._guess_photo, [self._photo], outputs)
            return

        text = gradio.Textbox(label="Text", placeholder="Type a text to label", submit_btn="Guess")
        self._guess = gradio.HTML(notice(), elem_id="guess")
        handle([text.submit], self._guess_text, [text], [self._guess])
        # The browser clears the guess by itself, so this cannot arrive after the next one.
        text.input(None, None, self._guess, js="() => ''")
        TableForm(self._guesser, self._card, self._scratch).lay_out()

    def _guess_text(self, text: str) -> Updates:
        [guess] = self._guesser.guesses([text])
        return {self._guess: notice(guess.problem) if guess.problem else self._shown(guess)}

    def _guess_photo(self, file: str) -> Updates:
        """Show the guess with its photo, and empty the drop zone so that it takes the next."""
        [guess] = self._guesser.guesses([file])
        if guess.problem:
            shown = notice(guess.problem.replace(file, Path(file).name))
        else:
            shown = self._shown(guess, thumbnail(data_url(read_square(Path(file)))))
        return {self._guess: shown, self._photo: None}

    def _shown(self, guess: Guess, photo: str = "") -> str:
        likeliest = np.argsort(-guess.probabilities, kind="stable")[:_MOST_LABELS_SHOWN]
        labels = [self._guesser.labels[place] for place in likeliest]
        title = labels[0]
        confidences = []

        if guess.confidence is None:
            remark = (
                "This run is not calibrated, so it has no confidence, and it names a label even "
                "where none fits. Train with --calibration_size to get one."
            )
        elif guess.confidence < _FITS_NO_LABEL_BELOW:
            title = "This fits no label"
            remark = f"The nearest is {labels[0]}, with a confidence of {guess.confidence:.2f}."
        else:
            if guess.confidence < _UNSURE_BELOW:
                title = f"Perhaps {labels[0]}"
            remark = "Confidence is the chance that a label is right, from 0 to 1."
            confidences = _confidences(labels, guess.probabilities[likeliest], guess.confidence)
        return render(
            "guess.html", photo=photo, title=title, remark=remark, confidences=confidences
        )


def _confidences(
    labels: list[str], probabilities: np.ndarray, confidence: float
) -> list[tuple[str, float]]:
    """Give the first label the guess's confidence, and the others their part of what is left."""
    best = probabilities[0]
    # Less confidence than probability may mean that no label fits, so the others do not gain.
    factor = confidence / best if confidence <= best else (1 - confidence) / (1 - best)
    confidences = [confidence, *(probabilities[1:] * factor)]
    pairs = zip(labels, confidences, strict=True)
    return [(label, value) for label, value in pairs if value >= _LEAST_SHOWN]
