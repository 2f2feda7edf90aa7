"""The engine that computes each distinct prefix once."""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from guessgym_train.engine.base import Engine, Pair, ReplySet, Sampling, Scoring, Tokens
from guessgym_train.engine.tree.activations import ActivationCache, Recall
from guessgym_train.engine.tree.cache import HISTORY_BUDGETS, KVCache
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.frozen import FrozenLayerCache
from guessgym_train.engine.tree.head import Positions
from guessgym_train.engine.tree.sampler import (
    LOGITS_PER_PASS,
    TreeSampler,
)
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.engine.tree.tree_pass import TreePass
from guessgym_train.engine.tree.trie import PrefixTree, count_nodes, within_budget

_MOST_RECALLED = 4096  # nodes to which a tree may grow if all its layers are looked up


class TreeEngine(Engine):
    """For a model that has no `tree_obstacle`."""

    def __init__(
        self,
        model: Any,
        token_budget: int,
        drafter: ReplySet | RecentReplies | None = None,
        frozen_cache_mb: float = 0,
    ) -> None:
        """With a cache for them, the layers below the adapter must never change."""
        super().__init__(model, token_budget)
        self.drafter, self._activations = drafter or ReplySet(), ActivationCache()
        self._frozen = FrozenLayerCache(model, frozen_cache_mb) if frozen_cache_mb > 0 else None
        self.reset()

    def reset(self, update_budget: int = 0) -> None:
        self._cache: KVCache | None = None
        self._update_budget = update_budget
        if self.model.device.type == "mps":  # it keeps a graph for each shape, and none comes again
            torch.mps.empty_cache()

    def kept_together(self, prompts: Sequence[Tokens]) -> int:
        """They fill half the cache, so it is refilled only after as much new work."""
        room = HISTORY_BUDGETS * self.token_budget // 2
        return max(
            bisect(range(len(prompts)), room, key=lambda n: count_nodes(sorted(prompts[: n + 1]))),
            1,
        )

    def sample(
        self, prompts: Sequence[Tokens], sampling: Sampling, allowed: Sequence[ReplySet] = ()
    ) -> list[Tokens]:
        sampler = TreeSampler(self._kv_cache(), sampling, self.token_budget, self.drafter)
        replies = sampler.sample(prompts, allowed)
        if isinstance(self.drafter, RecentReplies):
            # Copies within a group were never a second chance to guess right.
            self.drafter.learn(
                [reply for _, reply in sorted({*zip(prompts, replies, strict=True)})]
            )
        return replies

    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        cache = self._kv_cache()
        for run in within_budget(sequences, self.token_budget):
            cache.make_room(self.token_budget)
            paths = list(map(cache.tree.add, sequences[run]))
            cache.compute()
            yield from (cache.hidden[path.tolist()] for path in paths)

    def _kv_cache(self) -> KVCache:
        if self._cache is None:
            model, records = TreeModel(self.model), False
            if self._update_budget:
                self._activations.rewind(self._update_budget, len(model.layers))
                parts = self.model.modules()  # with dropout, the update draws its own masks
                records = not any(m.training and vars(m).get("p") for m in parts)
            recording = self._activations if records and model.fused else None
            self._cache = KVCache(model, self._forward, recording)
        return self._cache

    def _forward(self, model: TreeModel, context: TreePass) -> Tensor:
        self.before_pass()
        frozen = self._frozen
        below = frozen.below(context) if frozen and frozen.depth else None
        return model.hidden(context, below)

    def _passes(
        self, pairs: list[Pair], scoring: Scoring
    ) -> Iterator[tuple[list[Pair], Callable[[], Positions]]]:
        own = scoring.other_weights
        cache = KVCache(TreeModel(self.model), self._forward, None) if own else self._kv_cache()
        sequences = [prompt + reply[:-1] for prompt, reply in pairs]
        runs = list(within_budget(sequences, self.token_budget))
        if torch.is_grad_enabled():
            return self._passes_with_gradient(pairs, sequences, runs, cache, scoring)
        return (each for run in runs for each in self._cached_passes(pairs[run], cache))

    def _cached_passes(
        self, pairs: list[Pair], cache: KVCache
    ) -> Iterator[tuple[list[Pair], Callable[[], Positions]]]:
        cache.make_room(self.token_budget)
        predictors = cache.tree.predictors(pairs)
        cache.compute()

        def positions(nodes: list[int]) -> Positions:
            distinct, rows = _distinct(nodes, self.model.device)
            return Positions(cache.model.head, cache.hidden[distinct], rows)

        first, start, end = 0, 0, 0
        for count, (_, reply) in enumerate(pairs, 1):
            if (end := end + len(reply)) - start >= LOGITS_PER_PASS or count == len(pairs):
                yield pairs[first:count], partial(positions, predictors[start:end])
                first, start = count, end

    def _passes_with_gradient(
        self,
        pairs: list[Pair],
        sequences: list[Tokens],
        runs: list[slice],
        cache: KVCache,
        scoring: Scoring,
    ) -> Iterator[tuple[list[Pair], Callable[[], Positions]]]:
        nodes, recording = count_nodes(sequences), cache.recording
        # Recording what sampling has not, such as a reply's forced end, saves a second pass.
        if not (recording and nodes <= recording.capacity and (len(cache.tree) or len(runs) > 1)):
            cache.clear()
        for run in runs:
            if cache.recording:
                cache.tree.predictors(pairs[run])
                cache.compute()
        if cache.recording and len(cache.recording.kept) == len(cache.model.layers):
            # All is looked up, so it is mostly logits that take memory, if any are kept.
            roomier = self.token_budget * nodes // sum(len(reply) for _, reply in pairs)
            budget = max(min(roomier, _MOST_RECALLED), self.token_budget)
            whole = cache.model.head.summarises(scoring)
            runs = list(within_budget(sequences, nodes if whole else budget))
        recorded = (cache.tree, cache.recording.kept) if cache.recording else None
        for run in runs:
            yield pairs[run], partial(self._positions, pairs[run], cache.model, recorded)

    def _positions(
        self, pairs: list[Pair], model: TreeModel, recorded: tuple[PrefixTree, object] | None
    ) -> Positions:
        tree, device = PrefixTree(), model.device
        nodes, rows = _distinct(tree.predictors(pairs), device)
        context = TreePass(tree, None, device)
        if recorded and recorded[1] is self._activations.kept:  # else it has been rewound
            context.recall = Recall(self._activations, tree.nodes_in(recorded[0]), device)
        return Positions(model.head, self._forward(model, context)[nodes], rows)


def _distinct(nodes: list[int], device: torch.device) -> tuple[list[int], Tensor]:
    distinct, inverse = np.unique(nodes, return_inverse=True)
    return distinct.tolist(), torch.from_numpy(inverse).to(device)
