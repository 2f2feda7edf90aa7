"""Token sequences packed as a trie, so that a model computes each distinct prefix once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from guessgym_train.grpo.tree.plan import AttentionPlan, Path
from guessgym_train.grpo.tree.store import NodeStore

Tokens = tuple[int, ...]
ROOT: Path = np.empty(0, dtype=np.int32)


class PrefixTree:
    """A growing trie. `inputs` hands the nodes added since its last call to a model."""

    def __init__(self, store: NodeStore | None = None) -> None:
        """With a `store`, later passes attend to the nodes of earlier ones."""
        self._children: dict[tuple[int, int], int] = {}
        self._tokens: list[int] = []
        self._new_paths: list[Path] = []
        self.store = store

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def pending(self) -> int:
        return len(self._new_paths)

    def add(self, tokens: Sequence[int], after: Path = ROOT) -> Path:
        """Insert `tokens` below the end of `after`, and return the whole path."""
        path = np.empty(len(after) + len(tokens), dtype=np.int32)
        path[: len(after)] = after
        node = int(after[-1]) if len(after) else -1
        for depth, token in enumerate(tokens, len(after)):
            node = path[depth] = self._children.setdefault((node, token), len(self._tokens))
            if node == len(self._tokens):
                self._tokens.append(token)
                self._new_paths.append(path[: depth + 1])
        return path

    def keep_oldest(self, nodes: int) -> None:
        self._children = {edge: node for edge, node in self._children.items() if node < nodes}
        del self._tokens[nodes:]

    def child(self, node: int, token: int) -> int | None:
        return self._children.get((node, token))

    def in_next_pass(self, path: Path) -> int:
        """The node that ends `path`, or a twin of it if an earlier pass has computed it."""
        if path[-1] >= len(self) - self.pending:
            return int(path[-1])
        self._new_paths.append(np.append(path[:-1], np.int32(len(self))))
        self._tokens.append(self._tokens[path[-1]])
        return len(self) - 1

    def nodes_in(self, other: "PrefixTree") -> list[int]:
        """For each node, the one of `other` that ends the same tokens."""
        same = {-1: -1}
        for (parent, token), node in self._children.items():
            same[node] = other._children[same[parent], token]
        return [same[node] for node in range(len(self))]

    def inputs(self, logits_at: Sequence[int], device: torch.device) -> dict[str, Any]:
        """Model arguments for the new nodes, with the output head applied only at `logits_at`."""
        paths, self._new_paths = self._new_paths, []
        first = len(self) - len(paths)
        return {
            "input_ids": torch.tensor([self._tokens[first:]], device=device),
            "position_ids": torch.tensor([[len(path) - 1 for path in paths]], device=device),
            # Any 4D mask stops transformers from building a quadratic one of its own.
            "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
            "logits_to_keep": torch.tensor(logits_at, dtype=torch.int64, device=device) - first,
            "use_cache": False,
            "attention_plan": AttentionPlan(paths, self._tokens, self.store, device),
        }


def tree_logits(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """A row for each wanted node. Passes by accelerate's wrapper, which copies all to float32."""
    logits: torch.Tensor = vars(model).get("_original_forward", model)(**inputs).logits
    return logits.squeeze(0)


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
