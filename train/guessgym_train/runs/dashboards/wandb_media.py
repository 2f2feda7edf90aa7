"""Rollouts as W&B's tables, pictures and confusion matrices."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest

import wandb
from wandb.plot import CustomChart

from guessgym.data.images import image_of
from guessgym.data.splits import grouped
from guessgym.evaluation.statistics import metric_names
from guessgym.game import Game
from guessgym.rollouts import Rollout

_TABLE_ROWS = 300
_MOST_PHOTOS = 60
_FIELDS = ("id", "level", "text", "reply", "guess", "answer", "reward")


def replies_table(game: Game, rollouts: Sequence[Rollout]) -> wandb.Table:
    """Return a table of rollouts, with a column for each metric and each reward's `extra`."""
    own = [*_FIELDS, "transcript"]
    metrics = [name for name in metric_names(rollouts) if name not in own]
    all_extra = {name for rollout in rollouts for name in rollout.extra}
    extra = sorted(all_extra - {*own, *metrics})

    rows = []
    for rollout in _sample(game, rollouts):
        row = [getattr(rollout, name) for name in _FIELDS]
        row.append(rollout.dialogue)
        row += [rollout.metrics.get(name) for name in metrics]
        row += [rollout.extra.get(name) for name in extra]
        rows.append(row)
    return wandb.Table(columns=[*own, *metrics, *extra], data=rows)


def mistaken_photos(rollouts: Sequence[Rollout]) -> list[wandb.Image]:
    """Return the photos that were guessed wrong."""
    mistakes = [rollout for rollout in rollouts if rollout.thumbnail]
    return [
        wandb.Image(image_of(mistake.thumbnail), caption=f"{mistake.answer}, not {mistake.guess}")
        for mistake in mistakes[:_MOST_PHOTOS]
    ]


def confusion_matrix(rollouts: Sequence[Rollout], titles: Mapping[str, str]) -> CustomChart:
    """Return the counts of answers against guesses. `titles` has what to call each label."""
    places = {label: place for place, label in enumerate(titles)}
    other = len(places)
    return wandb.plot.confusion_matrix(
        y_true=[places.get(rollout.answer, other) for rollout in rollouts],
        preds=[places.get(rollout.guess, other) for rollout in rollouts],
        class_names=[*titles.values(), "(other)"],
        title="Held-out answers and guesses",
    )


def _sample(game: Game, rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Return some rollouts, worst first. Every label and level is there before any comes twice."""

    def score(rollout: Rollout) -> float:
        return rollout.metrics.get(game.success_metric, rollout.reward)

    def kind(rollout: Rollout) -> tuple[str, str]:
        label = rollout.answer if game.classes else ""
        return label, rollout.level

    kinds = grouped(sorted(rollouts, key=score), kind)
    in_turn = [rollout for rank in zip_longest(*kinds) for rollout in rank if rollout]
    count = max(_TABLE_ROWS, len(kinds))
    return sorted(in_turn[:count], key=score)
