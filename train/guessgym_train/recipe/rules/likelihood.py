"""weight = n · gain(y) · π(y)ᵃ / Σ π(y')ᵃ, over the distinct right episodes of a group of n.

With one right episode, that is the gradient of gain · log π(right). π is over the whole
vocabulary, so nothing outside the candidates can grow unchecked. The power a anneals from 0 to 1.
It assumes that success marks what is worth imitating, and so a group with none teaches nothing.
"""

from collections.abc import Mapping, Sequence

from scipy.special import softmax

from guessgym_train.engine.base import Pair, Sample
from guessgym_train.recipe.rules import Group, Step, Trajectory

_NEGLIGIBLE_SHARE = 0.01  # An episode with less of its group's weight is not worth computing.


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    """Share each group's weight among its right episodes."""
    annealing = step.settings.annealing
    power = min(step.progress / annealing, 1) if annealing else 1
    right_by_group = [_right_places(group) for group in groups]

    # An episode's probability matters only where it has a rival.
    rivals: list[Trajectory] = []
    for group, right in zip(groups, right_by_group, strict=True):
        if len(right) > 1:
            rivals += [group[place] for place in right]
    logprobs = dict(zip(rivals, step.logprobs(rivals), strict=True))

    result = []
    for group, right in zip(groups, right_by_group, strict=True):
        weights = _weights(group, right, logprobs, power)
        result += [episode.weighted(weight) for episode, weight in zip(group, weights, strict=True)]
    return result


def _weights(
    group: Group, right: Sequence[int], logprobs: Mapping[Trajectory, float], power: float
) -> list[float]:
    """Return the weight of each episode of one group."""
    weights = [0.0] * len(group)
    if not right:
        return weights

    # A reward that is shifted below 0 must not turn a right reply into one to avoid.
    floor = 0.0
    if any(group[place].reward <= 0 for place in right):
        floor = min(episode.reward for episode in group)

    shares = softmax([power * logprobs.get(group[place], 0.0) for place in right])
    for place, share in zip(right, shares.tolist(), strict=True):
        if share >= _NEGLIGIBLE_SHARE:
            gain = group[place].reward - floor
            weights[place] = len(group) * gain * share
    return weights


def _right_places(group: Group) -> list[int]:
    """Return the places of the distinct episodes that earn more than every failure.

    If there are none, though some episode partly succeeds, they are those with the best reward.
    """
    rewards = [episode.reward for episode in group]
    failures = [episode.reward for episode in group if episode.success < 1]
    best_failure = max(failures, default=float("-inf"))
    right = [place for place, reward in enumerate(rewards) if reward > best_failure]

    partly_succeeds = any(episode.success > 0 for episode in group)
    if not right and partly_succeeds and max(rewards) > min(rewards):
        right = [place for place, reward in enumerate(rewards) if reward == max(rewards)]

    first_places: dict[tuple[Pair, ...], int] = {}
    for place in right:
        first_places.setdefault(group[place].turns, place)
    return list(first_places.values())
