"""`--fit_to_data`: the prompt, batch and supervised steps for a labelled file of any size."""

import math
from dataclasses import replace
from statistics import fmean

from guessgym.adapters.tasks import task_game
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.situation import Situation

_LONGEST_LISTING = 120  # Characters. A longer list of labels costs more than it teaches.
_TOKEN_BUDGET = 300_000  # For all supervised steps. That is about twelve minutes on two cores.
_TEMPLATE_TOKENS = 8
_ROWS_MEASURED = 200
_MOST_EPOCHS = 8
_LEAST_STEPS = 60
_SMALLEST_BATCH = 16
_LARGEST_BATCH = 48
_BALANCED_FROM = 11  # Labels. With fewer, it is worth learning how common each one is.
_MOST_HELD_BACK = 400
_VARIED_FROM = 3  # Epochs. With fewer, the rows are not learned by heart.
_VARIATION = {"word_dropout": 0.25, "word_dropout_ramp": 0.3}
_CACHE_MB = 1500
_CACHE_FOR_ONE_BATCH_MB = 300


def with_fitted_prompt(game: Game) -> Game:
    """Return the game without the list of labels in its prompt, if that list is long."""
    is_long = len(", ".join(game.choices.candidates)) > _LONGEST_LISTING
    if game.task is None or not is_long or "include_labels" in game.origin.arguments:
        return game
    task = game.task.without_listed_labels()
    if task is game.task:
        return game
    arguments = {**game.origin.arguments, "include_labels": False}
    defaults = {**game.origin.default_arguments, "include_labels": False}
    origin = replace(game.origin, arguments=arguments, default_arguments=defaults)
    return replace(task_game(task), origin=origin)


def fit_to_data(draft: Draft, situation: Situation) -> None:
    """The supervised stage gets as many rows as help, within a budget of tokens."""
    if not draft["fit_to_data"]:
        return
    game = situation.game
    if not game.classes:
        raise InputError("--fit_to_data needs a task with labels.")
    rows = game.size("train")
    labels = len(game.classes)
    because = f"it suits {rows} rows and {labels} labels"
    if not game.origin.arguments.get("include_labels", True):
        because += ", which are left out of the prompt"

    affordable = _TOKEN_BUDGET / _tokens_per_row(situation)
    enough = 3000 + 200 * labels
    rows_shown = min(affordable, _MOST_EPOCHS * rows, enough)

    batch = min(max(labels, _SMALLEST_BATCH), _LARGEST_BATCH)
    batch = min(batch, max(int(affordable / _LEAST_STEPS), 2))
    draft.fill({"prompts_per_step": batch}, because)
    steps = max(math.ceil(rows_shown / draft["prompts_per_step"]), _LEAST_STEPS)
    draft.fill({"supervised_steps": steps, "balance_batches": labels >= _BALANCED_FROM}, because)

    # A tenth is held back, but of a small file 20 rows, as long as that is at most a fifth.
    held_back = max(rows // 10, min(rows // 5, 20))
    draft.fill({"calibration_size": min(held_back, _MOST_HELD_BACK)}, because)

    epochs = draft["supervised_steps"] * draft["prompts_per_step"] / rows
    if epochs >= _VARIED_FROM and not game.shows_photos:
        draft.fill(_VARIATION, because)

    # A text that is seen only once is not worth keeping in the cache.
    rows_recur = draft["max_steps"] or epochs > 1
    texts_recur = rows_recur and not draft["word_dropout"]
    draft.fill({"prefix_cache_mb": _CACHE_MB if texts_recur else _CACHE_FOR_ONE_BATCH_MB}, because)


def _tokens_per_row(situation: Situation) -> float:
    game = situation.game
    assert game.rows and game.labels
    lengths = [
        len(situation.codec.reply(example.text + game.labels.gold_reply(example)))
        for example in game.rows.train[:_ROWS_MEASURED]
    ]
    return fmean(lengths) + _TEMPLATE_TOKENS
