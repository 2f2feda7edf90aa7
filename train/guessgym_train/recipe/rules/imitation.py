"""weight = 1, whatever the reward: supervised learning on the episodes as they are given."""

from collections.abc import Sequence

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Step


def samples(groups: Sequence[Group], step: Step | None = None) -> list[list[Sample]]:
    return [episode.weighted(1.0) for group in groups for episode in group]
