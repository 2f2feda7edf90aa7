"""Token sequences packed as a trie, so that a model computes each distinct prefix once."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from guessgym_train.engine.base import Pair, Tokens

Path = NDArray[np.int32]  # the nodes from the root to a token, itself included
NO_NODE = -1
ROOT: Path = np.empty(0, dtype=np.int32)


class PrefixTree:
    """A growing trie, whose nodes are numbered in the order of their adding."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self.tokens: list[int] = []
        self.parents = array("i")  # -1 for a first token
        self.pending: list[Path] = []  # to each node that no pass has computed yet

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Sequence[int], after: Path = ROOT) -> Path:
        """Insert `tokens` below the end of `after`, and return the whole path."""
        path = np.empty(len(after) + len(tokens), dtype=np.int32)
        path[: len(after)] = after
        node = int(after[-1]) if len(after) else -1
        for depth, token in enumerate(tokens, len(after)):
            parent = node
            node = path[depth] = self._children.setdefault((parent, token), len(self.tokens))
            if node == len(self.tokens):
                self.parents.append(parent)
                self.tokens.append(token)
                self.pending.append(path[: depth + 1])
        return path

    def take_pending(self) -> list[Path]:
        paths, self.pending = self.pending, []
        return paths

    def keep_oldest(self, nodes: int) -> None:
        self._children = {edge: node for edge, node in self._children.items() if node < nodes}
        del self.tokens[nodes:], self.parents[nodes:]

    def predictors(self, pairs: Sequence[Pair]) -> list[int]:
        """Insert the pairs, and return the node before each reply token."""
        nodes: list[int] = []
        for prompt, same in groupby(pairs, lambda pair: pair[0]):
            path = self.add(prompt)
            for _, reply in same:
                nodes += self.add(reply[:-1], path)[len(prompt) - 1 :].tolist()
        return nodes

    def nodes_in(self, other: "PrefixTree") -> list[int]:
        """For each node, the one of `other` that ends the same tokens."""
        same = {-1: -1}
        for (parent, token), node in self._children.items():
            same[node] = other._children[same[parent], token]
        return [same[node] for node in range(len(self))]


def shared_length(first: Tokens, second: Tokens) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def count_nodes(ordered: Sequence[Tokens]) -> int:
    return sum(len(b) - shared_length(a, b) for a, b in pairwise([(), *ordered]))


def within_budget(ordered: Sequence[Tokens], budget: int) -> Iterator[slice]:
    """Cut sorted sequences into runs of about `budget` nodes, beside the prefix that all share."""
    if not ordered:
        return
    trunk = shared_length(ordered[0], ordered[-1])
    start, size = 0, len(ordered[0]) - trunk
    for index, tokens in enumerate(ordered[1:], 1):
        shared = shared_length(ordered[index - 1], tokens)
        size += len(tokens) - shared
        # A long prompt stays with its replies: a cut between them would compute it again.
        if size > max(budget, 2 * (shared - trunk)):
            yield slice(start, index)
            start, size = index, len(tokens) - trunk
    yield slice(start, len(ordered))
