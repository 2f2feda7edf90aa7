"""The constraint to a closed set of replies."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from guessgym_train.engine.constraints import ConstraintState, TokenIds
from guessgym_train.engine.tokens import Tokens


class _Prefix:
    """The beginning of one or more replies, as a node of their trie."""

    def __init__(self) -> None:
        self.children: dict[int, _Prefix] = {}

    @cached_property
    def allowed(self) -> TokenIds:
        return np.array(sorted(self.children), dtype=np.int64)

    def after(self, token: int) -> "_Prefix":
        return self.children[token]


class ReplySet:
    """A closed set of replies, such as a task's candidates. It can also draft free replies."""

    def __init__(self, replies: Iterable[Tokens] = ()) -> None:
        self._root = _Prefix()
        for reply in replies:
            prefix = self._root
            for token in reply:
                if token not in prefix.children:
                    prefix.children[token] = _Prefix()
                prefix = prefix.children[token]

    def start(self) -> ConstraintState:
        """Return the state of an empty reply."""
        return self._root

    def draft(self, reply: Tokens) -> Iterator[int]:
        """Yield the tokens up to the next fork, if one of the set begins with `reply`."""
        prefix = self._root
        for token in reply:
            if token not in prefix.children:
                return
            prefix = prefix.children[token]
        while len(prefix.children) == 1:
            [(token, prefix)] = prefix.children.items()
            yield token
