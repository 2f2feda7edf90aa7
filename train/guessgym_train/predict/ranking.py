"""The probability that a policy gives to each of a set of replies, among those alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax

from guessgym.data.splits import grouped
from guessgym_train.engine.base import Engine, Tokens
from guessgym_train.engine.tree.trie import shared_length

_NEGLIGIBLE = 0.005  # of a text's probability; such labels are not followed further
_SETTLED = 0.98  # a label with this probability has won, whatever the rest of its reply costs


class _Branch(NamedTuple):
    """Replies that agree in the first `length` tokens, which have this log-probability."""

    replies: list[Tokens]
    length: int
    logprob: float


def reply_probabilities(
    engine: Engine, prompts: Sequence[Tokens], replies: list[Tokens], exact: bool = False
) -> NDArray[np.float64]:
    """Prompts × replies. Unless `exact`, a reply is followed only while it can matter."""
    engine.reset()
    rows = [[_Branch(replies, _fork(replies), 0.0)] for _ in prompts]  # all pay alike up to there
    while due := [(n, branch) for n, row in enumerate(rows) for branch in _due(row, exact)]:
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


def _due(branches: list[_Branch], exact: bool) -> list[_Branch]:
    unfinished = [b for b in branches if b.length < len(b.replies[0])]
    if exact or not unfinished:
        return unfinished
    total = logsumexp([branch.logprob for branch in branches])
    best = max(branches, key=lambda branch: branch.logprob)
    if len(best.replies) == 1 and best.logprob - total > np.log(_SETTLED):
        return []
    return [b for b in unfinished if b.logprob - total > np.log(_NEGLIGIBLE) or b is best]


def _fork(replies: list[Tokens]) -> int:
    """The place of the first token in which they differ, or else of their last."""
    return min(shared_length(min(replies), max(replies)), len(replies[0]) - 1)
