"""As `likelihood`, but a group with no right episode imitates an earlier, rare success instead.

A policy that learns only from what it gets right favours the easy prompts. It soon stops trying
what the hard ones need, and then never solves them again. Rare successes stand in for those.
"""

import random
from collections.abc import Sequence
from statistics import fmean

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step, likelihood

_RARE = 0.2  # A success is rare if at most this share of its group succeeded.
_MOST_REMEMBERED = 1000


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    """Weigh as `likelihood` does, and fill the groups that teach nothing from memory."""
    result = likelihood.samples(groups, step)
    remembered = step.memory.setdefault("successes", [])
    unused = list(remembered)  # Only successes of earlier steps are rehearsed, and each once.
    rng = random.Random(step.progress)

    first_row = 0
    for group in groups:
        rows = result[first_row : first_row + len(group)]
        # They are kept as plain tuples, since a checkpoint holds no classes.
        taught = [tuple(sample) for row in rows for sample in row if sample.weight]
        if taught and fmean(episode.success for episode in group) <= _RARE:
            remembered.append(taught)
        elif not taught and unused:
            success = unused.pop(rng.randrange(len(unused)))
            result[first_row] = [Sample(*fields) for fields in success]
        first_row += len(group)

    del remembered[:-_MOST_REMEMBERED]
    return result
