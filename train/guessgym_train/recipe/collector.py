"""Playing the episodes of one update."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from guessgym.data.splits import grouped
from guessgym.episode import Episode, play
from guessgym.game import Case, Game
from guessgym.rollouts import Rollout, record
from guessgym_train.grpo.tree.logprobs import Pair
from guessgym_train.grpo.tree.memory import TreeMemory
from guessgym_train.grpo.tree.sampler import Sampling
from guessgym_train.grpo.tree.trie import Tokens
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.exploration import Explorer


@dataclass(frozen=True)
class CollectorSettings:
    num_generations: int
    max_completion_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float | None
    sample_candidates: bool
    explore_failed_groups: bool
    objective: str
    use_vllm: bool


class Row(NamedTuple):
    """One place in a group."""

    own: Rollout  # as the policy played it
    trained: Rollout  # after exploration
    turns: list[Pair]  # of the trained episode: each prompt, and the very ids of its reply
    logprob: float  # of those replies, where the objective needs it


class Collector:
    def __init__(self, policy: Policy, game: Game, settings: CollectorSettings) -> None:
        self._policy, self._game, self._settings = policy, game, settings
        # vLLM's log-probabilities belong to the replies that it sampled.
        restricted = settings.sample_candidates and len(game.choices) > 1 and not settings.use_vllm
        most = settings.max_completion_length
        randomness = settings.temperature, settings.top_k, settings.top_p, settings.min_p
        self.sampling = Sampling(most, *randomness, restricted)
        self._explorer = None
        if restricted and settings.explore_failed_groups:
            self._explorer = Explorer(game, policy.codec, most, settings.objective == "likelihood")

    def collect(
        self,
        cases: list[Case],
        first_row: int,
        generate: Callable[[list[Tokens]], list[Tokens]],
        memory: TreeMemory,
    ) -> list[Row]:
        """`cases` are this process's rows of the batch, so a group may begin in another's."""
        game, size = self._game, self._settings.num_generations
        own = play(game, cases, self._policy.player(self.sampling, generate))
        groups = grouped(own, lambda episode: (first_row + episode.row) // size)
        if self._explorer:
            groups = [self._explorer.explored(group) for group in groups]
        records = {e: record(game, e) for e in {*own, *(e for group in groups for e in group)}}
        logprobs = self._logprobs(groups, records, memory)
        return [
            Row(records[played], records[trained], _turns(trained), logprobs.get(trained, 0.0))
            for played, trained in zip(own, (e for group in groups for e in group), strict=True)
        ]

    def play_freely(self, cases: list[Case], memory: TreeMemory) -> list[Rollout]:
        """Greedily, over the whole vocabulary, as the model will be used."""
        greedy = Sampling(self.sampling.max_tokens)
        player = self._policy.player(greedy, lambda p: self._policy.generate(p, greedy, memory))
        return [record(self._game, episode) for episode in play(self._game, cases, player)]

    @torch.no_grad()
    def _logprobs(
        self, groups: list[list[Episode]], records: dict[Episode, Rollout], memory: TreeMemory
    ) -> dict[Episode, float]:
        """Of the episodes that may be right, in groups where several are."""
        needed: list[Episode] = []
        for group in groups if self._settings.objective == "likelihood" else ():
            best = max(episode.reward for episode in group)
            success = {e: records[e].metrics[self._game.success_metric] >= 1 for e in group}
            right = [e for e in group if success[e] or e.reward == best]
            all_alike = not any(success.values()) and len(right) == len(group)
            several = len({tuple(_turns(e)) for e in right}) > 1 and not all_alike
            if several or len(group) < self._settings.num_generations:
                needed += right
        if not needed:
            return {}
        pairs = [pair for episode in needed for pair in _turns(episode)]
        parts = self._policy.reply_logprob(pairs, memory).split([len(e.turns) for e in needed])
        return {episode: part.sum().item() for episode, part in zip(needed, parts, strict=True)}


def _turns(episode: Episode) -> list[Pair]:
    return [turn.reply.sampled for turn in episode.turns]
