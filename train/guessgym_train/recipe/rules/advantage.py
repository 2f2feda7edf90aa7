"""weight = (reward − the group's mean) / scale, for every turn of an episode. This is GRPO.

The scale is the group's or the batch's standard deviation, or 1, or the group's success rate,
which does not cancel a level's multiplier. Only differences of rewards count.
"""

from collections.abc import Sequence

import numpy as np

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step

_EPSILON = 1e-4  # TRL's


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    settings, rewards = step.settings, np.array([[e.reward for e in group] for group in groups])
    above_first = rewards - rewards[:, :1]  # exactly 0 for equals, whatever the rounding
    weights = above_first - above_first.mean(axis=1, keepdims=True)
    twice = settings.multi_objective_aggregation == "normalize_then_sum"
    if twice or settings.scale_rewards == "group":
        weights /= weights.std(axis=1, ddof=1, keepdims=True) + _EPSILON
    if twice or settings.scale_rewards == "batch":
        weights /= (weights if twice else rewards).std(ddof=1) + _EPSILON
    if settings.scale_rewards == "success":
        rate = np.array([[e.success for e in group] for group in groups]).mean(1, keepdims=True)
        weights /= np.where(rate > 0, rate.clip(min=1 / rewards.shape[1]), 1)
    if not settings.negative_advantages:
        weights = weights.clip(min=0)
    episodes = (episode for group in groups for episode in group)
    return [e.weighted(w) for e, w in zip(episodes, weights.ravel().tolist(), strict=True)]
