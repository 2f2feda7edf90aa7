"""weight = (reward − the group's mean) / scale, for every turn of an episode. This is GRPO.

The scale is the group's or the batch's standard deviation, or 1, or the group's success rate,
which does not cancel a level's multiplier. Only differences of rewards count.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step

Values = NDArray[np.float64]

_EPSILON = 1e-4  # TRL adds this to a standard deviation.


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    """Weigh each episode by its advantage."""
    settings = step.settings
    advantages = [_centred(group) for group in groups]

    if settings.multi_objective_aggregation == "normalize_then_sum":
        # TRL scales each group, and then the batch.
        advantages = [values / _deviation(values) for values in advantages]
        scale = _deviation(np.concatenate(advantages))
        advantages = [values / scale for values in advantages]
    elif settings.scale_rewards == "group":
        advantages = [values / _deviation(values) for values in advantages]
    elif settings.scale_rewards == "batch":
        scale = _deviation(np.array([episode.reward for group in groups for episode in group]))
        advantages = [values / scale for values in advantages]

    result = []
    for group, values in zip(groups, advantages, strict=True):
        if settings.scale_rewards == "success":
            values = values / _success_scale(group)
        if not settings.negative_advantages:
            values = values.clip(min=0)
        for episode, advantage in zip(group, values.tolist(), strict=True):
            result.append(episode.weighted(advantage))
    return result


def _centred(group: Group) -> Values:
    """Return the rewards less their mean. Equal rewards give exactly 0, whatever the rounding."""
    above_first = np.array([episode.reward - group[0].reward for episode in group])
    centred: Values = above_first - above_first.mean()
    return centred


def _deviation(values: Values) -> float:
    if len(values) < 2:
        return _EPSILON
    return float(values.std(ddof=1)) + _EPSILON


def _success_scale(group: Group) -> float:
    """Return the group's success rate, so that a rare success counts for more."""
    rate = fmean(episode.success for episode in group)
    if rate == 0:
        return 1.0
    return max(rate, 1 / len(group))
