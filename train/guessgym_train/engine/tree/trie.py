"""Token sequences packed as a trie, so that a model computes each distinct prefix once."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from guessgym_train.engine.tokens import Pair, Tokens

Path = NDArray[np.int32]  # the nodes from the root to a token, itself included
ROOT: Path = np.empty(0, dtype=np.int32)
NO_NODE = -1  # It is also the parent of a first token.


class PrefixTree:
    """A growing trie, whose nodes are numbered in the order in which they were added."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}  # by parent and token
        self.tokens: list[int] = []
        self.parents = array("i")
        self.pending: list[Path] = []  # the path to each node that no pass has computed yet

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, tokens: Sequence[int], after: Path = ROOT) -> Path:
        """Insert `tokens` below the end of `after`, and return the whole path."""
        path = np.empty(len(after) + len(tokens), dtype=np.int32)
        path[: len(after)] = after
        parent = int(after[-1]) if len(after) else NO_NODE
        for depth, token in enumerate(tokens, len(after)):
            unused = len(self.tokens)
            node = self._children.setdefault((parent, token), unused)
            path[depth] = node
            if node == unused:
                self.parents.append(parent)
                self.tokens.append(token)
                self.pending.append(path[: depth + 1])
            parent = node
        return path

    def take_pending(self) -> list[Path]:
        """Return the paths to the pending nodes, which then count as computed."""
        paths = self.pending
        self.pending = []
        return paths

    def keep_oldest(self, nodes: int) -> None:
        """Remove all but the first nodes. Parents are older than children, so a tree remains."""
        self._children = {edge: node for edge, node in self._children.items() if node < nodes}
        del self.tokens[nodes:]
        del self.parents[nodes:]

    def predictors(self, pairs: Sequence[Pair]) -> list[int]:
        """Insert the pairs, and return the node before each reply token."""
        nodes: list[int] = []
        for prompt, group in groupby(pairs, itemgetter(0)):
            prompt_path = self.add(prompt)
            for _, reply in group:
                path = self.add(reply[:-1], prompt_path)
                nodes += path[len(prompt) - 1 :].tolist()
        return nodes

    def nodes_in(self, other: "PrefixTree") -> list[int]:
        """Return, for each node, the one of `other` that ends the same tokens."""
        same = {NO_NODE: NO_NODE}
        for (parent, token), node in self._children.items():
            same[node] = other._children[same[parent], token]
        return [same[node] for node in range(len(self))]


def shared_length(first: Tokens, second: Tokens) -> int:
    """Return the length of the longest prefix that the two have in common."""
    for length, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return length
    return min(len(first), len(second))


def count_nodes(ordered: Sequence[Tokens]) -> int:
    """Return the size of the tree of sorted sequences, without building it."""
    neighbours = pairwise([(), *ordered])
    return sum(len(tokens) - shared_length(before, tokens) for before, tokens in neighbours)


def within_budget(ordered: Sequence[Tokens], budget: int) -> Iterator[slice]:
    """Cut sorted sequences into runs of about `budget` nodes, beside the prefix that all share."""
    if not ordered:
        return
    trunk = shared_length(ordered[0], ordered[-1])
    start = 0
    size = len(ordered[0]) - trunk
    for index, tokens in enumerate(ordered[1:], 1):
        shared = shared_length(ordered[index - 1], tokens)
        size += len(tokens) - shared
        # A long prompt stays with its replies: a cut between them would compute it again.
        if size > max(budget, 2 * (shared - trunk)):
            yield slice(start, index)
            start = index
            size = len(tokens) - trunk
    yield slice(start, len(ordered))
