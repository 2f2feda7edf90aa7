"""Speculative decoding: guessing how a reply goes on, so that one pass computes several tokens."""

from collections import Counter
from collections.abc import Collection, Iterator

from guessgym_train.engine.base import Tokens

_CONTEXTS = (8, 3, 2, 1)  # in tokens, the most telling first
_WORTH_COMPUTING = 0.5  # the least chance that a drafted token is reached
_MOST_CONTEXTS = 200_000
_BEGINNING = -1


class RecentReplies:
    """Drafts what followed the same tokens before, where such guesses have mostly been right."""

    def __init__(self) -> None:
        self._followers: dict[Tokens, Counter[int]] = {}
        self._guessed, self._right = Counter[object](), Counter[object]()

    def learn(self, replies: Collection[Tokens]) -> None:
        if len(self._followers) > _MOST_CONTEXTS:
            self._followers.clear()
        for reply in replies:
            for length, token in enumerate(reply):
                contexts = _contexts(reply[:length])
                if guess := self._guess(contexts):
                    self._guessed[guess[1]] += 1
                    self._right[guess[1]] += guess[0] == token
                for context in contexts:
                    self._followers.setdefault(context, Counter())[token] += 1

    def draft(self, reply: Tokens) -> Iterator[int]:
        chance = 1.0
        while guess := self._guess(_contexts(reply)):
            token, grounds = guess
            chance *= self._right[grounds] / (self._guessed[grounds] + 1)
            if chance < _WORTH_COMPUTING:
                return
            reply = (*reply, token)
            yield token

    def _guess(self, contexts: list[Tokens]) -> tuple[int, object] | None:
        """The likeliest token, and the kind of evidence for it."""
        for rank, context in enumerate(contexts):
            if seen := self._followers.get(context):
                [(token, count)], total = seen.most_common(1), seen.total()
                return token, (rank, min(total, 3), 4 * count // total)
        return None


def _contexts(reply: Tokens) -> list[Tokens]:
    tail = (_BEGINNING, *reply[-_CONTEXTS[0] :])
    return [tail[-size:] for size in _CONTEXTS]
