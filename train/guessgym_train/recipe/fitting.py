"""`--fit_to_data`: the prompt, batch and supervised steps for a labelled file of any size."""

import math
import statistics
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.loader import open_game
from guessgym.terminal import note
from guessgym_train.models.codec import ChatCodec

_LONGEST_LISTING = 120  # characters; a longer list of labels costs more than it teaches
_TOKENS = 300_000  # in all supervised steps: about twelve minutes on two cores
_TEMPLATE_TOKENS = 8
_MOST_EPOCHS, _LEAST_STEPS = 8, 60
_BATCH = range(16, 49)
_BALANCED_FROM = 11  # labels; with fewer, how common each is is worth learning
_MOST_HELD_BACK = 400
_CACHE_MB, _ONE_BATCH_MB = 1500, 300  # a row that is seen once is not worth keeping


def fit_prompt(game: Game) -> Game:
    long = len(", ".join(game.choices.candidates)) > _LONGEST_LISTING
    if long and "include_labels" not in game.origin.arguments:
        with suppress(InputError):
            return open_game(game.name, {**game.origin.arguments, "include_labels": False})
    return game


def fit_to_data(
    game: Game, codec: ChatCodec, values: Mapping[str, Any], given: Mapping[str, Any], quiet: bool
) -> dict[str, Any]:
    """Whatever the user gave stays as it is."""
    if not (game.classes and game.labels):
        raise InputError("--fit_to_data needs a task with labels.")
    rows, labels = game.size("train"), len(game.choices.candidates)
    sample = [game.example("train", row) for row in range(min(rows, 200))]
    tokens = statistics.fmean(len(codec.reply(e.text + game.labels.gold_reply(e))) for e in sample)
    affordable = _TOKENS / (tokens + _TEMPLATE_TOKENS)
    seen = min(affordable, _MOST_EPOCHS * rows, 3000 + 200 * labels)
    batch = min(max(labels, _BATCH.start), _BATCH[-1], max(int(affordable / _LEAST_STEPS), 2))
    batch = given.get("prompts_per_step", batch)
    steps = given.get("supervised_steps", max(math.ceil(seen / batch), _LEAST_STEPS))
    balanced = given.get("balance_batches", labels >= _BALANCED_FROM)
    held_back = min(max(rows // 10, min(rows // 5, 20)), _MOST_HELD_BACK)
    held_back = given.get("calibration_size", held_back)
    cache_mb = _CACHE_MB if values["max_steps"] or steps * batch > rows else _ONE_BATCH_MB
    if not quiet:
        listed = "listed in" if game.origin.arguments.get("include_labels", True) else "left out of"
        note(
            f"For {rows} rows and {labels} labels: {steps} supervised steps of {batch} rows, "
            f"{'each label in turn' if balanced else 'drawn at random'}, with the labels {listed} "
            f"the prompt and {held_back} rows held back for calibration."
        )
    return {
        "prompts_per_step": batch,
        "supervised_steps": steps,
        "balance_batches": balanced,
        "calibration_size": held_back,
        "prefix_cache_mb": given.get("prefix_cache_mb", cache_mb),
        "fit_to_data": False,
    }
