"""A trained run or its export as a classifier."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from guessgym.data.images import data_url, read_square
from guessgym.data.tables.rows import cell_text
from guessgym.errors import InputError, first_few, warn
from guessgym_train.engine.base import Tokens
from guessgym_train.models.policy import Policy, check_fits
from guessgym_train.predict.confidence import Array, Platt
from guessgym_train.predict.local import load_policy
from guessgym_train.predict.ranking import reply_probabilities, shared_start
from guessgym_train.predict.scope import Scope
from guessgym_train.runs.card import Card
from guessgym_train.runs.prompts import filled

_WINDOW, _BATCH = 256, 64  # a window's texts are sorted, so that a batch shares more prefixes
UNCALIBRATED = (
    "This run is not calibrated, so its confidence is only the guess's probability among labels, "
    "and may be high for a text that fits none. Train with --calibration_size."
)
_NOT_A_COLUMN = 'Give one column of texts, such as table["text"]. Found: {}.'
_MISSING = ("None", "nan", "<NA>", "NaT")  # as Arrow, NumPy and pandas print an empty cell


class Guess(NamedTuple):
    """For a text that could not be read, `label` is None and `problem` says why."""

    label: str | None
    confidence: float
    probabilities: Array
    problem: str = ""


class Guesser:
    """`texts` are strings, or paths for a run on photos."""

    def __init__(self, policy: Policy, card: Card) -> None:
        self.labels = list(card.candidates)
        self._policy, self._prompt = policy, card.prompt or []
        self._sees = card.takes_photos
        self._replies = [policy.codec.reply(reply) for reply in card.candidates.values()]
        self._reply_tokens = max(map(len, self._replies))
        self._calibration: tuple[Platt, Scope | None] | None = None
        if stored := card.calibration:
            self._calibration = Platt(stored["slope"], stored["offset"]), _scope_test(stored)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | None = None) -> "Guesser":
        """From a run folder or an export. The model is loaded once."""
        card = labelled_card(os.fspath(path))
        return cls(load_policy(os.fspath(path), device=device), card)

    def predict(
        self, texts: Iterable[Any], min_confidence: float | None = None
    ) -> list[str | None]:
        """The likeliest label of each text; None where the confidence is below `min_confidence`."""
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise InputError(f"min_confidence must be from 0 to 1, not {min_confidence}.")
        least, guesses = min_confidence or 0, self._all(texts, bool(min_confidence))
        return [guess.label if guess.confidence >= least else None for guess in guesses]

    def predict_proba(self, texts: Iterable[Any]) -> Array:
        """Texts × labels; each row sums to 1."""
        return np.array([guess.probabilities for guess in self._all(texts)]).reshape(
            -1, len(self.labels)
        )

    def confidence(self, texts: Iterable[Any]) -> Array:
        """How likely each guess is right; low for a text that fits no label."""
        return np.array([guess.confidence for guess in self._all(texts, True)], dtype=float)

    def _all(self, texts: Iterable[Any], needs_confidence: bool = False) -> list[Guess]:
        if isinstance(texts, str | os.PathLike):
            raise TypeError("Give a list of texts, even for one.")
        if isinstance(texts, Mapping) or getattr(texts, "ndim", 1) != 1:
            raise TypeError(_NOT_A_COLUMN.format(type(texts).__name__))
        if needs_confidence and not self._calibration:
            warn(UNCALIBRATED)
        guesses = list(self._stream(texts))
        if failed := [f"{n} ({guess.problem})" for n, guess in enumerate(guesses) if guess.problem]:
            warn(f"No guess for {len(failed)} texts, at {first_few(failed, 3)}.")
        return guesses

    def _stream(self, texts: Iterable[Any]) -> Iterator[Guess]:
        remaining, flat = iter(texts), np.full(len(self.labels), 1 / len(self.labels))
        while window := [self._text(item) for item in islice(remaining, _WINDOW)]:
            prompts, guesses = {}, {}
            for text in sorted(set(window)):
                try:
                    prompts[text] = self._encode(text)
                except InputError as error:
                    guesses[text] = Guess(None, 0.0, flat, str(error))
            readable = iter(prompts)
            while batch := list(islice(readable, _BATCH)):
                encoded = [prompts[text] for text in batch]
                probabilities = reply_probabilities(self._policy.engine, encoded, self._replies)
                sure = self._confidence(batch, encoded, probabilities)
                for text, row, confidence in zip(batch, probabilities, sure.tolist(), strict=True):
                    guesses[text] = Guess(self.labels[row.argmax()], confidence, row)
            yield from map(guesses.__getitem__, window)

    def _confidence(self, texts: list[str], prompts: list[Tokens], probabilities: Array) -> Array:
        sure: Array = probabilities.max(axis=1)
        if not self._calibration:
            return sure
        platt, test = self._calibration
        if test is None:
            return platt.scaled(sure)
        guessed = probabilities.argmax(axis=1).tolist()
        cosines = test.cosines(self._policy.engine, self._begun(prompts), guessed)
        return platt.scaled(sure) * test.factors(cosines)

    def _begun(self, prompts: Iterable[Tokens]) -> list[Tokens]:
        """Each with the reply up to where a label is chosen."""
        start = shared_start(self._replies)
        return [prompt + start for prompt in prompts]

    def _text(self, item: Any) -> str:
        if not isinstance(item, str):
            if isinstance(item, Sized):
                raise TypeError(_NOT_A_COLUMN.format(f"a {type(item).__name__} in place of a text"))
            item = None if str(item) in _MISSING else item
        text = cell_text(item)
        # Tokenizers refuse half of an emoji, which a text that was cut short may end in.
        return text if self._sees else text.encode(errors="ignore").decode()

    def _encode(self, text: str) -> Tokens:
        if not text:
            raise InputError("The text is empty.")
        content = data_url(read_square(Path(text))) if self._sees else text
        prompt = self._policy.codec.prompt(filled(self._prompt, content))
        check_fits("The text", prompt, self._reply_tokens, self._policy.context, "a reply of")
        return prompt


def _scope_test(stored: Mapping[str, Any]) -> Scope | None:
    if "scope" in stored:
        return Scope(**stored["scope"])
    return None


def labelled_card(name: str) -> Card:
    if not (card := Card.of(name)):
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
