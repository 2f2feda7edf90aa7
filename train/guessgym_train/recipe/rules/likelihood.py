"""weight = n · gain(y) · π(y)ᵃ / Σ π(y')ᵃ, over the distinct right episodes of a group of n.

With one right episode, that is the gradient of gain · log π(right). π is over the whole
vocabulary, so nothing outside the candidates can grow unchecked. The power a anneals from 0 to 1.
It assumes that success marks what is worth imitating, and so a group with none teaches nothing.
"""

from collections.abc import Sequence

from scipy.special import softmax

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step

_NEGLIGIBLE = 0.01  # of a group's weight; such an episode is not worth its arithmetic


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    annealing, rights = step.settings.annealing, list(map(_right, groups))
    power = min(step.progress / annealing, 1) if annealing else 1
    rivals = [g[n] for g, right in zip(groups, rights, strict=True) if right[1:] for n in right]
    logprobs, result = dict(zip(rivals, step.logprobs(rivals), strict=True)), []
    for group, right in zip(groups, rights, strict=True):
        weights = [0.0] * len(group)
        shares = softmax([power * logprobs.get(group[n], 0.0) for n in right]) if right else ()
        # A reward shifted below 0 must not turn a right reply into one to avoid.
        floor = min(e.reward for e in group) * any(group[n].reward <= 0 for n in right)
        for n, share in zip(right, shares, strict=True):
            if share >= _NEGLIGIBLE:
                weights[n] = len(group) * (group[n].reward - floor) * float(share)
        result += [episode.weighted(w) for episode, w in zip(group, weights, strict=True)]
    return result


def _right(group: Group) -> list[int]:
    """The places of those that succeed; or of the best, if the reward ranks a failure as high."""
    rewards = [episode.reward for episode in group]
    failures = [episode.reward for episode in group if episode.success < 1]
    right = [n for n, reward in enumerate(rewards) if not failures or reward > max(failures)]
    if not right and any(e.success > 0 for e in group) and max(rewards) > min(rewards):
        right = [n for n, reward in enumerate(rewards) if reward == max(rewards)]
    return sorted({group[n].turns: n for n in reversed(right)}.values())
