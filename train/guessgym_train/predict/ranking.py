"""The probability that a policy gives to each of a set of replies, among those alone.

The replies form a tree. It is searched from fork to fork, and only along its likely branches.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from guessgym.data.splits import grouped
from guessgym_train.engine.base import Engine
from guessgym_train.engine.tokens import Tokens
from guessgym_train.engine.tree.trie import shared_length
from guessgym_train.predict.confidence import Array

# These are shares of the likeliest branch's probability.
_NEGLIGIBLE = 0.02  # A branch with less is not followed.
_CLOSE = 0.25  # A rival with more could still win by how its reply ends.


class _Branch(NamedTuple):
    """Replies that agree in the first `length` tokens, which have this log-probability."""

    replies: list[Tokens]
    length: int
    logprob: float

    @property
    def is_whole_reply(self) -> bool:
        return self.length == len(self.replies[0])


class _Step(NamedTuple):
    """The way from a branch, through its next fork, to some of its replies."""

    row: int  # the place of the prompt
    parent: _Branch
    replies: list[Tokens]
    length: int


def reply_probabilities(engine: Engine, prompts: Sequence[Tokens], replies: list[Tokens]) -> Array:
    """Return prompts × replies. Replies that were not told apart share their prefix's."""
    # All replies pay alike for the start that they share, so it is not scored.
    root = _Branch(replies, len(shared_start(replies)), 0.0)
    frontiers = [[root] for _ in prompts]
    while True:
        steps = []
        for row, frontier in enumerate(frontiers):
            for branch in _worth_following(frontier):
                frontier.remove(branch)
                steps += _steps_from(branch, row)
        if not steps:
            return np.array([_probabilities(frontier, replies) for frontier in frontiers])

        pairs = []
        for step in steps:
            reply = step.replies[0]
            scored = reply[: step.parent.length]
            pairs.append((prompts[step.row] + scored, reply[len(scored) : step.length]))
        for step, logprob in zip(steps, engine.logprobs(pairs), strict=True):
            branch = _Branch(step.replies, step.length, step.parent.logprob + logprob)
            frontiers[step.row].append(branch)


def shared_start(replies: list[Tokens]) -> Tokens:
    """Return the tokens before the first in which the replies differ, or else before their last."""
    length = shared_length(min(replies), max(replies))
    return replies[0][: min(length, len(replies[0]) - 1)]


def _worth_following(frontier: list[_Branch]) -> list[_Branch]:
    """Return the branches whose next tokens could change the result.

    Past its last fork, a trained model ends a reply with a probability near 1. Those tokens would
    be most of the work, so they are scored only in a close call.
    """
    likely = _above(_NEGLIGIBLE, frontier)
    unfinished = [branch for branch in likely if not branch.is_whole_reply]
    forking = [branch for branch in unfinished if len(branch.replies) > 1]
    if forking:
        return forking
    is_close_call = len(_above(_CLOSE, frontier)) > 1
    return unfinished if is_close_call else []


def _above(share: float, frontier: list[_Branch]) -> list[_Branch]:
    """Return the branches that have more than this share of the likeliest one's probability."""
    least = max(branch.logprob for branch in frontier) + np.log(share)
    return [branch for branch in frontier if branch.logprob > least]


def _steps_from(branch: _Branch, row: int) -> list[_Step]:
    """Return a step for each token that can be chosen at the branch's next fork."""
    length = len(shared_start(branch.replies)) + 1
    parts = grouped(branch.replies, lambda reply: reply[:length])
    return [_Step(row, branch, part, length) for part in parts]


def _probabilities(frontier: list[_Branch], replies: list[Tokens]) -> list[float]:
    """Return each reply's probability, which is an equal part of its branch's."""
    shares = softmax([branch.logprob for branch in frontier])
    by_reply: dict[Tokens, float] = {}
    for branch, share in zip(frontier, shares, strict=True):
        by_reply |= dict.fromkeys(branch.replies, share / len(branch.replies))
    return [by_reply[reply] for reply in replies]
