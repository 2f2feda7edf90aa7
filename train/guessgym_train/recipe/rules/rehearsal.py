"""As `likelihood`, but a group with no right episode imitates an earlier, rare success instead.

A policy that learns only from what it gets right favours the easy prompts. It soon stops trying
what the hard ones need, and then never solves them again. Rare successes stand in for those.
"""

import random
from collections.abc import Sequence
from statistics import fmean

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step, likelihood

_RARE = 0.2  # the highest share of a group
_MOST_REMEMBERED = 1000


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    result, first = likelihood.samples(groups, step), 0
    remembered, rng = step.memory.setdefault("successes", []), random.Random(step.progress)
    earlier = list(remembered)
    for group in groups:
        rows, first = range(first, first + len(group)), first + len(group)
        taught = [tuple(sample) for row in rows for sample in result[row] if sample.weight]
        if taught and fmean(episode.success for episode in group) <= _RARE:
            remembered.append(taught)
        elif not taught and earlier:
            result[rows[0]] = [Sample(*each) for each in earlier.pop(rng.randrange(len(earlier)))]
    del remembered[:-_MOST_REMEMBERED]
    return result
