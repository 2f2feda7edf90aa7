"""Fitting a run's confidence on rows that were kept out of training, and checking it on eval."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np

from guessgym.batching import batched
from guessgym.data.tables.cells import cell_text
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.task import Example
from guessgym.types import Case
from guessgym_train.engine.tokens import Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.predict.confidence import Platt, calibration_error, coverage
from guessgym_train.predict.guesser import Guesser
from guessgym_train.predict.labeller import BATCH, Labeller
from guessgym_train.predict.scope import Likeness, Scope
from guessgym_train.predict.words import has_words, is_mostly_capitalised
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.runs.card import CALIBRATION, Card
from guessgym_train.runs.folder import RunFolder

# So many train rows are run through the model, to show the scope of each label.
_ROWS_A_LABEL = 30
_LEAST_ROWS_A_LABEL = 4
_MOST_ROWS = 1000

_ROWS_READ = 2000  # So many train rows show how texts are spelt.
_RARE = 0.02  # A way of spelling that a smaller share of them has is foreign to the task.


class _Row(NamedTuple):
    """A labelled text, as the model is shown it."""

    text: str
    prompt: Tokens
    answer: str


def calibrate(
    policy: Policy,
    game: Game,
    folder: RunFolder,
    practice: Sequence[int],
    held_back: Sequence[int],
    held_out: Sequence[Case],
) -> dict[str, Any] | None:
    """Write the calibration into the run folder, and return how well it holds on eval.

    `practice` and `held_back` are positions in train. A run that has no held-back rows, or is no
    classifier, gets no calibration.
    """
    card = Card.of(folder.path) if held_back else None
    if card is None or not card.prompt or not card.candidates:
        return None
    labeller = Labeller(policy, card)

    train_texts = [example.text for example in _balanced_sample(game, practice, _ROWS_READ)]
    ignores_case = not card.takes_photos and _is_rare(is_mostly_capitalised, train_texts)
    needs_words = _is_rare(lambda text: not has_words(text), train_texts)

    typical = _balanced_sample(game, practice, _typical_count(len(labeller.labels)))
    labelled = [example for example in typical if example.answer in card.candidates]
    typical_rows = _readable_rows(labeller, labelled, ignores_case)
    held_back_examples = [game.example("train", position) for position in held_back]
    held_back_rows = _readable_rows(labeller, held_back_examples, ignores_case)
    if not typical_rows or not held_back_rows:
        return None

    prompts = [row.prompt for row in typical_rows]
    scope = labeller.scope_of(prompts, [row.answer for row in typical_rows])
    scope = replace(scope, ignores_case=ignores_case, needs_words=needs_words)
    platt, scope = _fit(labeller, scope, held_back_rows)
    calibration = {"rows": len(held_back_rows), **asdict(platt), "scope": asdict(scope)}
    folder.write(CALIBRATION, calibration)

    guesser = Guesser(policy, replace(card, calibration=calibration))
    eval_examples = [game.example("eval", case.position) for case in held_out]
    return {"rows": len(held_back_rows), **_quality(guesser, eval_examples)}


def _typical_count(label_count: int) -> int:
    wanted = min(_ROWS_A_LABEL * label_count, _MOST_ROWS)
    return max(wanted, _LEAST_ROWS_A_LABEL * label_count)


def _balanced_sample(game: Game, positions: Sequence[int], count: int) -> list[Example]:
    """Return up to `count` distinct train examples, about equally many of each label."""
    cases = Schedule(game, positions, seed=0, balanced=True).take(count)
    return [game.example("train", case.position) for case in dict.fromkeys(cases)]


def _is_rare(trait: Callable[[str], bool], texts: Sequence[str]) -> bool:
    having = [text for text in texts if trait(text)]
    return len(having) < _RARE * len(texts)


def _readable_rows(
    labeller: Labeller, examples: Sequence[Example], ignores_case: bool
) -> list[_Row]:
    """Return the examples that `Guesser` could read, as it would read them."""
    rows = []
    for example in examples:
        text = cell_text(example.text)
        if ignores_case and is_mostly_capitalised(text):
            text = text.lower()
        with suppress(InputError):  # The text is empty, or too long.
            rows.append(_Row(text, labeller.prompt(text), example.answer))
    return sorted(rows)  # Neighbours then share prefixes.


def _fit(labeller: Labeller, scope: Scope, rows: Sequence[_Row]) -> tuple[Platt, Scope]:
    """Fit the scope's edge, and then Platt's scaling, with one run of the model over the rows."""
    probability_parts = []
    likenesses = []
    for prompts in batched((row.prompt for row in rows), BATCH):
        part = labeller.probabilities(prompts)
        probability_parts.append(part)
        likenesses.append(labeller.likeness(prompts, part, scope))
    probabilities = np.concatenate(probability_parts)
    cosines = np.concatenate([likeness.cosines for likeness in likenesses])
    distances = np.concatenate([likeness.distances for likeness in likenesses])

    scope = scope.fitted(cosines)
    texts = None if labeller.takes_photos else [row.text for row in rows]
    in_scope = scope.in_scope(Likeness(cosines, distances), texts)
    guessed = [labeller.labels[place] for place in probabilities.argmax(axis=1)]
    right = [label == row.answer for label, row in zip(guessed, rows, strict=True)]
    return Platt.fit(probabilities.max(axis=1), right, in_scope), scope


def _quality(guesser: Guesser, examples: Sequence[Example]) -> dict[str, Any]:
    """Return the calibration error on the examples, and what each least confidence answers."""
    if not examples:
        return {"error": None, "coverage": []}
    guesses = list(guesser.guesses(example.text for example in examples))
    confidence = np.array([guess.confidence for guess in guesses], dtype=float)
    pairs = zip(guesses, examples, strict=True)
    right = [guess.label == example.answer for guess, example in pairs]
    return {"error": calibration_error(confidence, right), "coverage": coverage(confidence, right)}
