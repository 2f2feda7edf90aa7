"""Keeping answers in play that the policy has stopped sampling."""

from collections.abc import Sequence

import torch

from guessgym_train.tree.trie import Tokens


def diversified(replies: Sequence[Tokens], candidates: Sequence[Tokens]) -> list[Tokens]:
    """A failed group with its repeats replaced by untried candidates, drawn at random.

    A second copy of a wrong reply teaches nothing, and a label that is never tried is never
    rewarded. The draw knows no label: only the reward can tell which candidate was right.
    """
    distinct = list(dict.fromkeys(replies))
    untried = [candidate for candidate in candidates if candidate not in distinct]
    drawn = [untried[index] for index in torch.randperm(len(untried)).tolist()]
    return [*distinct, *drawn, *replies][: len(replies)]
