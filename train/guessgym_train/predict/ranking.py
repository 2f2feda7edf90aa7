"""The probability that a policy gives to each of a set of replies, among those alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from guessgym.data.splits import grouped
from guessgym_train.engine.base import Engine, Tokens
from guessgym_train.engine.tree.trie import shared_length

_NEGLIGIBLE = 0.002  # of the likeliest reply's probability; such labels are not followed further


class _Branch(NamedTuple):
    """Replies that agree in the first `length` tokens, which have this log-probability."""

    replies: list[Tokens]
    length: int
    logprob: float


def reply_probabilities(
    engine: Engine, prompts: Sequence[Tokens], replies: list[Tokens]
) -> NDArray[np.float64]:
    """Prompts × replies. Negligible ones share the probability of their last scored prefix."""
    engine.reset()
    rows = [[_Branch(replies, _fork(replies), 0.0)] for _ in prompts]  # all pay alike up to there
    while due := [(n, branch) for n, row in enumerate(rows) for branch in _due(row)]:
        steps = []
        for n, branch in due:
            rows[n].remove(branch)
            end = _fork(branch.replies) + 1
            steps += [(n, branch, part, end) for part in grouped(branch.replies, lambda r: r[:end])]  # noqa: B023
        pairs = [(prompts[n] + p[0][: b.length], p[0][b.length : end]) for n, b, p, end in steps]
        for (n, branch, part, end), logprob in zip(steps, engine.logprobs(pairs), strict=True):
            rows[n].append(_Branch(part, end, branch.logprob + logprob))
    found = []
    for row in rows:
        each = zip(row, softmax([branch.logprob for branch in row]), strict=True)
        by_reply = {
            reply: p / len(branch.replies) for branch, p in each for reply in branch.replies
        }
        found.append([by_reply[reply] for reply in replies])
    return np.array(found)


def shared_start(replies: list[Tokens]) -> Tokens:
    return replies[0][: _fork(replies)]


def _due(branches: list[_Branch]) -> list[_Branch]:
    """A prefix is likelier than its replies, so once none is due, the best is a whole reply."""
    least = max(branch.logprob for branch in branches) + np.log(_NEGLIGIBLE)
    return [b for b in branches if b.length < len(b.replies[0]) and b.logprob > least]


def _fork(replies: list[Tokens]) -> int:
    """The place of the first token in which they differ, or else of their last."""
    return min(shared_length(min(replies), max(replies)), len(replies[0]) - 1)
