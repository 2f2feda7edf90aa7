"""Speculative decoding: guessing how a reply goes on, so that one pass computes several tokens."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

from guessgym_train.engine.tokens import Tokens

_CONTEXT_LENGTHS = (8, 3, 2, 1)  # in tokens, the most telling first
_WORTH_COMPUTING = 0.5  # the least chance that a drafted token is reached
_MOST_CONTEXTS = 200_000
_BEGINNING = -1  # It stands in a context before a reply's first token.
_OFTEN = 3  # A context that was seen more often than this is trusted no more.

# How well a guess is founded: which length of context matched, how often that context was seen,
# and in how many quarters of those times the guessed token followed.
_Evidence = tuple[int, int, int]


class Drafter(Protocol):
    """Guesses the next tokens of a reply. A wrong guess wastes work, and changes no sample."""

    def draft(self, reply: Tokens) -> Iterator[int]:
        """Yield the tokens that are likely enough to follow `reply`."""


class _Guess(NamedTuple):
    token: int
    evidence: _Evidence


class RecentReplies:
    """Drafts what followed the same tokens before, where such guesses have mostly been right."""

    def __init__(self) -> None:
        self._followers: dict[Tokens, Counter[int]] = {}  # by context
        self._guessed = Counter[_Evidence]()
        self._right = Counter[_Evidence]()

    def learn(self, replies: Collection[Tokens]) -> None:
        """Note what follows what in the replies, and how often a guess would have been right."""
        if len(self._followers) > _MOST_CONTEXTS:
            self._followers.clear()
        for reply in replies:
            for length, token in enumerate(reply):
                self._learn_token(_contexts(reply[:length]), token)

    def draft(self, reply: Tokens) -> Iterator[int]:
        """Yield guesses for as long as all of them together are likely to be right."""
        chance = 1.0
        while True:
            guess = self._guess(_contexts(reply))
            if guess is None:
                return
            chance *= self._right[guess.evidence] / (self._guessed[guess.evidence] + 1)
            if chance < _WORTH_COMPUTING:
                return
            reply = (*reply, guess.token)
            yield guess.token

    def _learn_token(self, contexts: list[Tokens], token: int) -> None:
        guess = self._guess(contexts)
        if guess:
            self._guessed[guess.evidence] += 1
            if guess.token == token:
                self._right[guess.evidence] += 1
        for context in contexts:
            self._followers.setdefault(context, Counter())[token] += 1

    def _guess(self, contexts: list[Tokens]) -> _Guess | None:
        """Return the commonest token after the longest of the contexts that has been seen."""
        for rank, context in enumerate(contexts):
            followers = self._followers.get(context)
            if followers:
                [(token, count)] = followers.most_common(1)
                seen = followers.total()
                return _Guess(token, (rank, min(seen, _OFTEN), 4 * count // seen))
        return None


def _contexts(reply: Tokens) -> list[Tokens]:
    tail = (_BEGINNING, *reply[-_CONTEXT_LENGTHS[0] :])
    return [tail[-length:] for length in _CONTEXT_LENGTHS]
