"""Fitting a run's confidence on rows that were kept out of training, and checking it on eval."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from guessgym.game import Game
from guessgym.task import Example
from guessgym.types import Case
from guessgym_train.engine.base import Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.predict.confidence import Platt, calibration_error, coverage
from guessgym_train.predict.guesser import Guesser
from guessgym_train.predict.scope import Scope
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.runs.card import CALIBRATION, Card
from guessgym_train.runs.folder import RunFolder

_ROWS_A_LABEL, _LEAST_ROWS_A_LABEL, _MOST_ROWS = 30, 4, 1000  # of train, that show its scope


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
    guesser = Guesser(policy, replace(card, calibration=None))
    places = {label: place for place, label in enumerate(guesser.labels)}
    typical = [row for row in _typical_rows(game, practice) if row.answer in places]
    rows = [game.example("train", position) for position in held_back]
    if not typical or not (rows := [row for row in rows if row.text.strip()]):
        return None
    probabilities, guessed, right = _guessed(guesser, rows)
    answers = [places[row.answer] for row in typical]
    scope = Scope.of(policy.engine, _begun(guesser, typical), answers, len(places))
    cosines = scope.cosines(policy.engine, _begun(guesser, rows), guessed)
    scope = scope.fitted(cosines)
    platt = Platt.fit(probabilities, right, scope.factors(cosines))
    fitted = {"rows": len(rows), **asdict(platt), "scope": asdict(scope)}
    folder.write(CALIBRATION, fitted)
    if not held_out:
        return {"rows": len(rows), "error": None, "coverage": []}
    examples = [game.example("eval", case.position) for case in held_out]
    sure, _, right = _guessed(Guesser(policy, replace(card, calibration=fitted)), examples)
    error = calibration_error(sure, right)
    return {"rows": len(rows), "error": error, "coverage": coverage(sure, right)}


def _typical_rows(game: Game, practice: Sequence[int]) -> list[Example]:
    labels = len(game.choices.candidates)
    count = max(min(_ROWS_A_LABEL * labels, _MOST_ROWS), _LEAST_ROWS_A_LABEL * labels)
    cases = Schedule(game, practice, seed=0, balanced=True).take(count)
    rows = (game.example("train", case.position) for case in dict.fromkeys(cases))
    return [row for row in rows if row.text.strip()]


def _begun(guesser: Guesser, rows: list[Example]) -> list[Tokens]:
    return guesser._begun(guesser._encode(guesser._text(row.text)) for row in rows)


def _guessed(guesser: Guesser, rows: list[Example]) -> tuple[Any, list[int], list[bool]]:
    """The confidence of each guess, its place among the labels, and whether it is right."""
    guesses = list(guesser._stream(row.text for row in rows))
    right = [guess.label == row.answer for guess, row in zip(guesses, rows, strict=True)]
    places = [int(guess.probabilities.argmax()) for guess in guesses]
    return np.array([guess.confidence for guess in guesses]), places, right
