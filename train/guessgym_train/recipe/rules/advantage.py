"""weight = (reward − the group's mean) / scale, for every turn of an episode. This is GRPO.

The scale is the group's or the batch's standard deviation, or 1, or the group's success rate,
which does not cancel a level's multiplier. Only differences of rewards count.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step, Trajectory

_EPSILON = 1e-4  # TRL's


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    settings = step.settings
    twice = settings.multi_objective_aggregation == "normalize_then_sum"
    weights = []
    for group in groups:
        above_first = np.array([episode.reward - group[0].reward for episode in group])
        own = above_first - above_first.mean()  # exactly 0 for equals, whatever the rounding
        if twice or settings.scale_rewards == "group":
            own /= _deviation(own)
        weights.append(own)
    if twice or settings.scale_rewards == "batch":
        rewards = np.array([episode.reward for group in groups for episode in group])
        scale = _deviation(np.concatenate(weights) if twice else rewards)
        weights = [own / scale for own in weights]
    result: list[list[Sample]] = []
    for group, own in zip(groups, weights, strict=True):
        if settings.scale_rewards == "success" and (rate := fmean(e.success for e in group)):
            own /= max(rate, 1 / len(group))
        own = own if settings.negative_advantages else own.clip(min=0)
        result += map(Trajectory.weighted, group, own.tolist())
    return result


def _deviation(values: NDArray[np.float64]) -> float:
    return float(values.std(ddof=min(len(values) - 1, 1))) + _EPSILON
