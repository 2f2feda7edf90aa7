"""A trained run or its export as a classifier."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import NamedTuple

import numpy as np

from guessgym.batching import batched
from guessgym.data.tables.cells import cell_text
from guessgym.errors import InputError, first_few, warn
from guessgym_train.engine.tokens import Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.predict.confidence import Array, Platt
from guessgym_train.predict.labeller import BATCH, Labeller
from guessgym_train.predict.local import load_policy
from guessgym_train.predict.locking import MODEL_LOCK
from guessgym_train.predict.scope import Scope
from guessgym_train.predict.words import is_mostly_capitalised
from guessgym_train.runs.card import Card

UNCALIBRATED = (
    "This run is not calibrated, so it has no confidence. To get one, train it again with "
    "--calibration_size, such as a tenth of the train rows."
)

_WINDOW = 256  # So many texts are sorted, so that each batch of them shares more prefixes.
_CLEARLY_IN_SCOPE = 0.98
_NOT_A_COLUMN = 'Give one column of texts, such as table["text"]. Found: {}.'
_EMPTY_CELLS = ("None", "nan", "<NA>", "NaT")  # Arrow, NumPy and pandas print theirs like this.


class Guess(NamedTuple):
    """The result for one text. If it could not be read, `label` is None and `problem` says why."""

    label: str | None
    confidence: float | None  # It is None if the run is not calibrated.
    probabilities: Array  # They are among the labels alone, and sum to 1.
    problem: str = ""
    in_scope: float = 1.0  # From 0 to 1, this is how surely the text belongs to its label.

    def is_unsure(self, min_confidence: float) -> bool:
        """Return whether the guess has a confidence, and that is below the least one."""
        return self.confidence is not None and self.confidence < min_confidence


class Guesser:
    """A classifier of texts, or of photos given as paths. Threads may share it."""

    def __init__(self, policy: Policy, card: Card) -> None:
        self._labeller = Labeller(policy, card)
        self.labels = list(card.candidates)
        stored = card.calibration or {}
        self._platt = Platt(stored["slope"], stored["offset"]) if stored else None
        self._scope = Scope(**stored["scope"]) if "scope" in stored else None

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | None = None) -> "Guesser":
        """Load a run folder or an export."""
        name = os.fspath(path)
        card = labelled_card(name)
        with MODEL_LOCK:
            return cls(load_policy(name, device=device), card)

    @property
    def is_calibrated(self) -> bool:
        """Whether its guesses have a confidence."""
        return self._platt is not None

    def predict(
        self, texts: Iterable[object], min_confidence: float | None = None
    ) -> list[str | None]:
        """Return each text's likeliest label, or None where it is below `min_confidence`."""
        least = min_confidence or 0
        if not 0 <= least <= 1:
            raise InputError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        if least and not self.is_calibrated:
            raise InputError(UNCALIBRATED)
        return [None if guess.is_unsure(least) else guess.label for guess in self._all(texts)]

    def predict_proba(self, texts: Iterable[object]) -> Array:
        """Return texts × labels. Each row sums to 1, even for a text that fits no label."""
        rows = [guess.probabilities for guess in self._all(texts)]
        return np.array(rows).reshape(-1, len(self.labels))

    def confidence(self, texts: Iterable[object]) -> Array:
        """Return how likely each guess is right, which is low for a text that fits no label."""
        if not self.is_calibrated:
            raise InputError(UNCALIBRATED)
        return np.array([guess.confidence for guess in self._all(texts)], dtype=float)

    def guesses(self, texts: Iterable[object]) -> Iterator[Guess]:
        """Yield each text's guess in order. This is for the package's own commands and pages."""
        for window in batched(map(_as_text, texts), _WINDOW):
            by_text: dict[str, Guess] = {}
            for batch in batched(sorted(set(window)), BATCH):
                with MODEL_LOCK:
                    by_text |= self._guess_in_any_case(batch)
            for text in window:
                yield by_text[text]

    def _all(self, texts: Iterable[object]) -> list[Guess]:
        """Return the guesses for a user's column of texts, and warn of those that failed."""
        if isinstance(texts, str | os.PathLike):
            raise TypeError("Give a list of texts, even for one.")
        if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1:
            raise TypeError(_NOT_A_COLUMN.format(type(texts).__name__))
        guesses = list(self.guesses(texts))
        failed = [f"{at} ({guess.problem})" for at, guess in enumerate(guesses) if guess.problem]
        if failed:
            warn(f"No guess for {len(failed)} texts, at {first_few(failed, 3)}.")
        return guesses

    def _guess_in_any_case(self, texts: Sequence[str]) -> dict[str, Guess]:
        """Return each text's guess, and read capitals as lower case where they are foreign."""
        if self._scope is None or self._labeller.takes_photos:
            return self._guess(texts)

        lowered = {text: text.lower() for text in texts if is_mostly_capitalised(text)}
        if self._scope.ignores_case:
            guesses = self._guess([lowered.get(text, text) for text in texts])
            return {text: guesses[lowered.get(text, text)] for text in texts}

        # Capitals may be a signal, as they are of spam. They go only if they put a text in doubt.
        guesses = self._guess(texts)
        doubted = [text for text in lowered if guesses[text].in_scope < _CLEARLY_IN_SCOPE]
        second_guesses = self._guess([lowered[text] for text in doubted])
        for text in doubted:
            second = second_guesses[lowered[text]]
            if second.in_scope > guesses[text].in_scope and not second.problem:
                guesses[text] = second
        return guesses

    def _guess(self, texts: Sequence[str]) -> dict[str, Guess]:
        """Return the guess for each text as it is written."""
        prompts = {}
        failures = {}
        for text in texts:
            try:
                prompts[text] = self._labeller.prompt(text)
            except InputError as error:
                uniform = np.full(len(self.labels), 1 / len(self.labels))
                confidence = 0.0 if self.is_calibrated else None
                failures[text] = Guess(None, confidence, uniform, str(error))
        if not prompts:
            return failures
        return failures | self._guess_readable(prompts)

    def _guess_readable(self, prompt_by_text: Mapping[str, Tokens]) -> dict[str, Guess]:
        texts = list(prompt_by_text)
        prompts = list(prompt_by_text.values())
        probabilities = self._labeller.probabilities(prompts)

        in_scope = np.ones(len(texts))
        if self._scope:
            likeness = self._labeller.likeness(prompts, probabilities, self._scope)
            words = None if self._labeller.takes_photos else texts
            in_scope = self._scope.in_scope(likeness, words)

        guesses = {}
        for text, row, belonging in zip(texts, probabilities, in_scope.tolist(), strict=True):
            confidence = float(self._platt.scaled(row.max()) * belonging) if self._platt else None
            guesses[text] = Guess(self.labels[row.argmax()], confidence, row, in_scope=belonging)
        return guesses


def labelled_card(name: str) -> Card:
    """Return the card of a run or an export, and refuse one that is no classifier."""
    card = Card.of(name)
    if card is None:
        if Path(name, "config.json").exists():
            raise InputError(
                f"{name} holds a model, but not its labels and prompt, as exports made by "
                "earlier versions do not. Give the run folder instead, or export it again."
            )
        raise InputError(f"{name}: not a run folder of `guessgym train`, nor an export.")
    if not card.candidates:
        raise InputError(
            f"{name}: {card.env_id} has no fixed set of answers to rank. Use `guessgym eval` or "
            "`guessgym demo`, or `guessgym export` it and generate replies."
        )
    if not card.prompt:
        raise InputError(
            f"{name}: its prompt cannot be made from a text alone, as it takes several turns or a "
            "wrapper rewrote the text. Use `guessgym eval` or `guessgym demo`."
        )
    return card


def _as_text(cell: object) -> str:
    """Return the text of one cell of a list, or of a column of Arrow, NumPy or pandas."""
    if isinstance(cell, str):
        return cell_text(cell)
    if isinstance(cell, Sized):
        raise TypeError(_NOT_A_COLUMN.format(f"a {type(cell).__name__} in place of a text"))
    return "" if str(cell) in _EMPTY_CELLS else cell_text(cell)
