"""`--fit_to_data`: the prompt, batch and supervised steps for a labelled file of any size."""

import json
import math
import statistics
from typing import Any

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.terminal import note
from guessgym_train.config import TrainConfig
from guessgym_train.models.codec import ChatCodec

_LONGEST_LISTING = 120  # characters; a longer list of labels costs more than it teaches
_TOKENS = 300_000  # in all supervised steps: about twelve minutes on two cores
_TEMPLATE_TOKENS = 8
_MOST_EPOCHS, _LEAST_STEPS = 8, 60
_BATCH = range(16, 49)
_BALANCED_FROM = 11  # labels; with fewer, how common each is is worth learning
_MOST_HELD_BACK = 400
_CACHE_MB, _ONE_BATCH_MB = 1500, 300  # a row that is seen once is not worth keeping


def fitted_prompt(config: TrainConfig, game: Game) -> TrainConfig:
    """Changes the game to match."""
    if not (game.task and game.candidates and game.labelled):
        raise InputError("--fit_to_data needs a task with labels.")
    leave_out = getattr(game.task, "_leave_labels_out", None)
    short = len(", ".join(game.candidates)) <= _LONGEST_LISTING
    if not leave_out or short or "include_labels" in config.task_arguments:
        return config
    leave_out()
    game.arguments = {"include_labels": False, **game.arguments}
    return config.changed(env_args=json.dumps({"include_labels": False, **config.task_arguments}))


def fitted_training(config: TrainConfig, game: Game, codec: ChatCodec) -> TrainConfig:
    """Whatever the user gave stays as it is."""
    task: Any = game.task
    rows, labels = game.size("train"), len(game.candidates)
    sample = task.examples("train")[:200]
    tokens = statistics.fmean(len(codec.reply(e.text + task.gold_reply(e))) for e in sample)
    affordable = _TOKENS / (tokens + _TEMPLATE_TOKENS)
    seen = min(affordable, _MOST_EPOCHS * rows, 3000 + 200 * labels)
    batch = min(max(labels, _BATCH.start), _BATCH[-1], max(int(affordable / _LEAST_STEPS), 2))
    batch = config.given.get("prompts_per_step", batch)
    chosen = {
        "prompts_per_step": batch,
        "supervised_steps": max(math.ceil(seen / batch), _LEAST_STEPS),
        "balance_batches": labels >= _BALANCED_FROM,
        "calibration_size": min(max(rows // 10, min(rows // 5, 20)), _MOST_HELD_BACK),
    }
    batches = config.given.get("supervised_steps", chosen["supervised_steps"])
    repeats = config.max_steps or batches * batch > rows
    chosen["prefix_cache_mb"] = _CACHE_MB if repeats else _ONE_BATCH_MB
    config = config.changed(**chosen | config.given | {"fit_to_data": False})
    listed = getattr(task.config, "include_labels", True)
    if config.process_index == 0:
        note(
            f"For {rows} rows and {labels} labels: {config.supervised_steps} supervised steps of "
            f"{batch} rows, {'each label in turn' if config.balance_batches else 'drawn at random'}"
            f", with the labels {'listed in' if listed else 'left out of'} the prompt and "
            f"{config.calibration_size} rows held back for calibration."
        )
    return config
