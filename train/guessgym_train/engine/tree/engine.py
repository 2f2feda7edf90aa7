"""The engine that computes each distinct prefix once."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from guessgym_train.engine.base import Engine, Sampling, Scoring, ScoringPass
from guessgym_train.engine.constraints import Constraint
from guessgym_train.engine.constraints.replies import ReplySet
from guessgym_train.engine.tokens import Pair, Tokens
from guessgym_train.engine.tree.activations import ActivationCache, Recall
from guessgym_train.engine.tree.cache import HISTORY_BUDGETS, KVCache
from guessgym_train.engine.tree.forward import TreeModel
from guessgym_train.engine.tree.frozen import FrozenLayerCache
from guessgym_train.engine.tree.head import Positions
from guessgym_train.engine.tree.sampler import LOGITS_PER_PASS, TreeSampler
from guessgym_train.engine.tree.speculation import Drafter, RecentReplies
from guessgym_train.engine.tree.tree_pass import TreePass
from guessgym_train.engine.tree.trie import PrefixTree, count_nodes, within_budget

_MOST_RECALLED_NODES = 4096  # A tree may grow to this size if all its layers are looked up.


class _Recorded(NamedTuple):
    """The tree whose activations were recorded, and what identifies that recording."""

    tree: PrefixTree
    kept: object


class _Predictions(Positions):
    """The last hidden states before the reply tokens, from which the head can be run in parts."""

    def logits_before(self, places: Tensor) -> Tensor:
        """Return the logits that predict the reply tokens at these places."""
        return self.head.logits(self.hidden[self.rows[places]])


class TreeEngine(Engine):
    """The engine for a model that has no `tree_obstacle`."""

    def __init__(
        self,
        model: PreTrainedModel,
        token_budget: int,
        drafter: Drafter | None = None,
        frozen_cache_mb: float = 0,
    ) -> None:
        """With a cache for them, the layers below the adapter must never change."""
        super().__init__(model, token_budget)
        self.drafter = drafter or ReplySet()
        self._activations = ActivationCache()
        self._frozen = FrozenLayerCache(model, frozen_cache_mb) if frozen_cache_mb > 0 else None
        self.reset()

    def reset(self, update_budget: int = 0) -> None:
        """Forget what was computed. Given a budget in tokens, keep what follows for an update."""
        self._cache: KVCache | None = None
        self._update_budget = update_budget
        if self.model.device.type == "mps":  # It keeps a graph for each shape, and none recurs.
            torch.mps.empty_cache()

    def kept_together(self, prompts: Sequence[Tokens]) -> int:
        """Return how many prompts fill half the cache, which then lasts for as much new work."""

        def nodes_of_first(count: int) -> int:
            return count_nodes(sorted(prompts[:count]))

        room = HISTORY_BUDGETS * self.token_budget // 2
        fitting = bisect(range(1, len(prompts) + 1), room, key=nodes_of_first)
        return max(fitting, 1)

    def sample(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        allowed: Sequence[Constraint | None] = (),
    ) -> list[Tokens]:
        """Return a reply to each prompt, with its stop token."""
        sampler = TreeSampler(self._kv_cache(), sampling, self.token_budget, self.drafter)
        replies = sampler.sample(prompts, allowed)
        if isinstance(self.drafter, RecentReplies):
            # Copies within a group were never a second chance to guess right.
            distinct = sorted(set(zip(prompts, replies, strict=True)))
            self.drafter.learn([reply for _, reply in distinct])
        return replies

    def states(self, sequences: Sequence[Tokens]) -> Iterator[Tensor]:
        """Yield, for each sequence in turn, the last hidden state of every token."""
        cache = self._kv_cache()
        for run in within_budget(sequences, self.token_budget):
            cache.make_room(self.token_budget)
            paths = [cache.tree.add(tokens) for tokens in sequences[run]]
            cache.compute()
            for path in paths:
                yield cache.hidden[path.tolist()]

    def _kv_cache(self) -> KVCache:
        """Return the cache of the present weights, which the first call since `reset` makes."""
        if self._cache is None:
            model = TreeModel(self.model)
            recording = None
            if self._update_budget:
                self._activations.rewind(self._update_budget, len(model.layers))
                # With dropout, the update draws its own masks, so nothing can be reused.
                if model.fused and not _has_active_dropout(self.model):
                    recording = self._activations
            self._cache = KVCache(model, self._forward, recording)
        return self._cache

    def _forward(self, model: TreeModel, tree_pass: TreePass) -> Tensor:
        """Return the last hidden states of a pass. Every pass of this engine goes through here."""
        if self._frozen and self._frozen.depth:
            return model.hidden(tree_pass, self._frozen.below(tree_pass))
        return model.hidden(tree_pass)

    def _passes(self, pairs: list[Pair], scoring: Scoring) -> Iterator[ScoringPass]:
        if scoring.other_weights:
            cache = KVCache(TreeModel(self.model), self._forward)
        else:
            cache = self._kv_cache()
        if torch.is_grad_enabled():
            yield from self._passes_with_gradient(pairs, cache, scoring)
        else:
            for run in within_budget(_inputs_of(pairs), self.token_budget):
                yield from self._cached_passes(pairs[run], cache)

    def _cached_passes(self, pairs: list[Pair], cache: KVCache) -> Iterator[ScoringPass]:
        """Compute the pairs in the KV cache, and cut them into parts whose logits fit."""
        cache.make_room(self.token_budget)
        predictors = cache.tree.predictors(pairs)
        cache.compute()

        def predictions(nodes: list[int]) -> _Predictions:
            distinct, rows = _distinct(nodes, self.model.device)
            return _Predictions(cache.model.head, cache.hidden[distinct], rows)

        first_pair = 0
        first_token = 0
        tokens = 0
        for count, (_, reply) in enumerate(pairs, 1):
            tokens += len(reply)
            if tokens - first_token >= LOGITS_PER_PASS or count == len(pairs):
                run = partial(predictions, predictors[first_token:tokens])
                yield ScoringPass(pairs[first_pair:count], run)
                first_pair = count
                first_token = tokens

    def _passes_with_gradient(
        self, pairs: list[Pair], cache: KVCache, scoring: Scoring
    ) -> Iterator[ScoringPass]:
        """Cut the pairs into trees of their own, whose layers look up what has been recorded."""
        inputs = _inputs_of(pairs)
        nodes = count_nodes(inputs)
        runs = list(within_budget(inputs, self.token_budget))
        _complete_recording(cache, [pairs[run] for run in runs], nodes)
        recorded = None
        if cache.recording:
            recorded = _Recorded(cache.tree, cache.recording.kept)
            if len(cache.recording.kept) == len(cache.model.layers):
                budget = self._recalled_budget(pairs, nodes, cache.model.head.summarises(scoring))
                runs = list(within_budget(inputs, budget))
        for run in runs:
            yield ScoringPass(pairs[run], partial(self._predict, pairs[run], cache.model, recorded))

    def _recalled_budget(self, pairs: list[Pair], nodes: int, keeps_no_logits: bool) -> int:
        """Return the size of a tree whose layers are all looked up. Only logits then take room."""
        if keeps_no_logits:
            return nodes
        reply_tokens = sum(len(reply) for _, reply in pairs)
        with_a_budget_of_logits = self.token_budget * nodes // reply_tokens
        return max(min(with_a_budget_of_logits, _MOST_RECALLED_NODES), self.token_budget)

    def _predict(
        self, pairs: list[Pair], model: TreeModel, recorded: _Recorded | None
    ) -> _Predictions:
        """Run the model, with gradients, on a tree of these pairs alone."""
        tree = PrefixTree()
        nodes, rows = _distinct(tree.predictors(pairs), model.device)
        recall = None
        # The backward pass may run this again after the activations have been rewound.
        if recorded and recorded.kept is self._activations.kept:
            recall = Recall(self._activations, tree.nodes_in(recorded.tree), model.device)
        hidden = self._forward(model, TreePass(tree, None, model.device, recall=recall))
        return _Predictions(model.head, hidden[nodes], rows)


def _complete_recording(cache: KVCache, parts: list[list[Pair]], nodes: int) -> None:
    """Record what sampling has not, such as a reply's forced end, or else drop the recording.

    It pays where sampling has recorded the rest, or where the update would run a tree twice.
    """
    fits = cache.recording is not None and nodes <= cache.recording.capacity
    pays = len(cache.tree) > 0 or len(parts) > 1
    if not (fits and pays):
        cache.clear()
    for pairs in parts:
        if cache.recording:
            cache.tree.predictors(pairs)
            cache.compute()


def _inputs_of(pairs: Sequence[Pair]) -> list[Tokens]:
    """Return the tokens that the model reads. It never reads a reply's last one."""
    return [prompt + reply[:-1] for prompt, reply in pairs]


def _has_active_dropout(model: PreTrainedModel) -> bool:
    return any(module.training and vars(module).get("p") for module in model.modules())


def _distinct(nodes: list[int], device: torch.device) -> tuple[list[int], Tensor]:
    """Return the distinct nodes, and the place of each given node among them."""
    distinct, places = np.unique(nodes, return_inverse=True)
    return distinct.tolist(), torch.from_numpy(places).to(device)
