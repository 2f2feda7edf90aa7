"""Fitting a run's confidence on rows that were kept out of training, and checking it on eval."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import numpy as np

from guessgym.game import Case, Game
from guessgym.task import Example
from guessgym_train.models.policy import Policy
from guessgym_train.predict.confidence import Calibration, calibration_error, coverage
from guessgym_train.predict.guesser import Guesser
from guessgym_train.runs.card import CALIBRATION, Card
from guessgym_train.runs.folder import RunFolder

_TRAIN_TEXTS = 30_000  # more would leave few runs of characters unseen


def calibrate(
    policy: Policy,
    game: Game,
    folder: RunFolder,
    practice: Sequence[int],
    held_back: Sequence[int],
    held_out: Sequence[Case],
) -> dict[str, Any] | None:
    """Writes the calibration into the run folder, and returns how well it holds on eval."""
    if not held_back or not (card := Card.of(folder.path)) or not card.prompt:
        return None

    def words(example: Example) -> str:
        return "" if card.takes_photos else example.text

    def guessed(known: Card, examples: list[Example]) -> tuple[Any, list[bool]]:
        guesses = list(Guesser(policy, known)._stream(example.text for example in examples))
        right = [g.label == example.answer for g, example in zip(guesses, examples, strict=True)]
        return np.array([guess.confidence for guess in guesses]), right

    rows = [game.example("train", position) for position in held_back]
    train = (words(game.example("train", p)) for p in islice(practice, _TRAIN_TEXTS))
    probabilities, right = guessed(replace(card, calibration=None), rows)
    fitted = asdict(Calibration.fit(probabilities, right, list(map(words, rows)), train))
    folder.write(CALIBRATION, fitted)
    if not held_out:
        return {"rows": len(rows), "error": None, "coverage": []}
    examples = [game.example("eval", case.position) for case in held_out]
    checked = guessed(replace(card, calibration=fitted), examples)
    return {"rows": len(rows), "error": calibration_error(*checked), "coverage": coverage(*checked)}
