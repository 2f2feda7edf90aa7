"""One step of GRPO, from top to bottom: draw, play, weigh and update.

An episode has three shapes on the way. It is an `Episode` while it is played. A rule sees it as a
`Trajectory`, which is its tokens and its reward, and turns that into weighted `Sample`s. The curves
see it as a `Rollout`, which is its text and its metrics.

Every process draws the same cases, plays its own share of them, and then weighs the whole batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from guessgym.data.splits import grouped
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.play import play
from guessgym.rollouts import Rollout, record, success_of
from guessgym.types import Case, Episode
from guessgym_train.engine.base import ReplySet, Sample
from guessgym_train.grpo.samples import SampleTrainer, WeightedBatch
from guessgym_train.models.policy import Policy, likely_replies
from guessgym_train.recipe.launch.processes import run_and_share_errors
from guessgym_train.recipe.practice.exploration import Explorer
from guessgym_train.recipe.practice.schedule import Schedule
from guessgym_train.recipe.rules import Trajectory, find_rule
from guessgym_train.recipe.rules.context import StepContext
from guessgym_train.recipe.rules.replays import moves_of
from guessgym_train.runs import migrations
from guessgym_train.settings.settings import Settings

_STEPS_BETWEEN_FREE_PLAY = 5


class GrpoTrainer(SampleTrainer):
    """transformers' training loop calls `training_step`, and then steps the optimizer."""

    def __init__(
        self, policy: Policy, game: Game, schedule: Schedule, settings: Settings, folder: Path
    ) -> None:
        arguments = settings.for_trainer(output_dir=str(folder))
        super().__init__(policy.engine, policy.codec.tokenizer, policy.stop_tokens, arguments)
        self._policy = policy
        self._game = game
        self._schedule = schedule
        self._settings = settings

        self._rule = find_rule(settings.objective)
        self._rule_memory: dict[str, Any] = {}
        self._cases_learned_from = 0  # The schedule has drawn more while a step is under way.

        self._candidates: ReplySet | None = None
        self._explorer: Explorer | None = None
        # vLLM's log-probabilities belong to the replies that it sampled, so it must sample freely.
        if settings.sample_candidates and len(game.choices.answers) > 1 and not settings.use_vllm:
            self._candidates = ReplySet(likely_replies(game, policy.codec))
            if settings.explore_failed_groups:
                self._explorer = Explorer(game, policy.codec, settings)

        # The curves show these, which are of the latest batch.
        self.rollouts: list[Rollout] = []  # As the policy played it, before any exploration.
        self.free_rollouts: list[Rollout] = []  # Greedy play that was not held to the candidates.
        self.unscored_share = 0.0  # Of the episodes.
        self.learning_share = 1.0  # Of the groups: those that give a gradient.

    def training_step(self, model: nn.Module, inputs: object, num_items_in_batch: object) -> Tensor:
        """Add the gradient of one micro-batch. The first of a batch collects that batch."""
        if self.needs_new_batch():
            self.collect_batch()
        return self.update(model, inputs, num_items_in_batch)

    def collect_batch(self) -> None:
        """Play a batch of episodes with the present weights, and queue their samples."""
        with self.collecting():
            cases = self.draw()
            rollouts, trajectories = self.play(cases)
            samples = self.weigh(trajectories)

        rewards = [trajectory.reward for trajectory in trajectories]
        texts = [rollout.text for rollout in rollouts]
        self.learn_from(WeightedBatch(samples, rewards, texts))
        self._cases_learned_from = self._schedule.drawn

    # 1. Draw

    def draw(self) -> list[Case]:
        """Return a case for each episode. A group of episodes shares one, so they compare."""
        prompts = self._schedule.take(self._settings.prompts_per_generation)
        return [case for case in prompts for _ in range(self.num_generations)]

    # 2. Play

    def play(self, cases: Sequence[Case]) -> tuple[list[Rollout], list[Trajectory]]:
        """Play all cases, and return each episode as the policy played it and as it is learned."""
        random_state = torch.get_rng_state()
        try:
            own = run_and_share_errors(lambda: self._play_own_share(cases))
        except Exception:
            torch.set_rng_state(random_state)  # A checkpoint taken now stands before this step.
            raise
        rollouts, trajectories, free_rollouts = (gather_object(part) for part in own)

        pairs = zip(rollouts, trajectories, strict=True)
        self.rollouts = [rollout for rollout, trajectory in pairs if trajectory.is_scored]
        self.free_rollouts += free_rollouts
        self.unscored_share = 1 - len(self.rollouts) / len(rollouts)
        return rollouts, trajectories

    def _play_own_share(
        self, cases: Sequence[Case]
    ) -> tuple[list[Rollout], list[Trajectory], list[Rollout]]:
        """Play this process's rows of the batch, which may begin in the middle of a group."""
        settings = self._settings
        rows = self.own_rows(len(cases))
        own_cases = [cases[row] for row in rows]
        player = self._policy.player(
            settings.max_completion_length,
            self.sample,
            self._candidates,
            random_moves=getattr(self._rule, "RANDOM_MOVES", 0.0),
            temperature=settings.temperature,
            top_k=settings.top_k,
            top_p=settings.top_p,
            min_p=settings.min_p,
        )
        episodes = play(self._game, own_cases, player, trainer_state=self.state)

        trajectories = []
        for group in grouped(episodes, lambda episode: rows[episode.row] // self.num_generations):
            explored = self._explorer.explore(group) if self._explorer else group
            trajectories += [self._trajectory(episode) for episode in explored]

        rollouts = [record(self._game, episode) for episode in episodes]
        return rollouts, trajectories, self._play_freely(own_cases[:: self.num_generations])

    def _trajectory(self, episode: Episode) -> Trajectory:
        turns = tuple(turn.reply.sampled for turn in episode.turns if turn.reply.sampled)
        has_legal_moves = any(turn.legal for turn in episode.turns)
        return Trajectory(
            turns=turns,
            reward=episode.reward,
            success=success_of(self._game, episode),
            case=episode.case,
            moves=moves_of(episode) if has_legal_moves else (),
            is_cut_off=any(reply[-1] not in self._policy.stop_tokens for _, reply in turns),
            is_scored=not episode.unscored,
        )

    def _play_freely(self, cases: Sequence[Case]) -> list[Rollout]:
        """Play without the candidates at times, since with them a reply is never malformed."""
        is_due = (self.state.global_step + 1) % _STEPS_BETWEEN_FREE_PLAY == 0
        if not (self._candidates and is_due):
            return []
        greedy = self._policy.player(self._settings.max_completion_length, self.sample)
        episodes = play(self._game, cases, greedy, trainer_state=self.state)
        return [record(self._game, episode) for episode in episodes]

    # 3. Weigh

    def weigh(self, trajectories: Sequence[Trajectory]) -> list[list[Sample]]:
        """Return each episode's samples, with the weights that the rule gives them.

        Under plain GRPO, a weight is the episode's advantage over its group.
        """
        scored_rows = [row for row, each in enumerate(trajectories) if each.is_scored]
        if not scored_rows:
            raise InputError(
                "The rewards gave None for a whole batch, so there is nothing to learn."
            )
        rows_by_group = grouped(scored_rows, lambda row: row // self.num_generations)
        groups = [[trajectories[row] for row in rows] for rows in rows_by_group]

        context = StepContext(
            settings=self._settings,
            progress=self.state.global_step / self.args.max_steps,
            memory=self._rule_memory,
            policy=self._policy,
            game=self._game,
            positions=self._schedule.positions,
            own_episodes=[trajectories[row] for row in self.own_rows(len(trajectories))],
            gathered_weights=self.gathered_weights,
        )
        weighted = self._rule.samples(groups, context)

        samples: list[list[Sample]] = [[] for _ in trajectories]
        for row, own_samples in zip(scored_rows, weighted, strict=True):
            is_masked = self._settings.mask_truncated_completions and trajectories[row].is_cut_off
            if not is_masked:
                samples[row] = own_samples

        self.learning_share = fmean(
            any(sample.weight for row in rows for sample in samples[row]) for rows in rows_by_group
        )
        return samples

    # 4. Update

    def update(self, model: nn.Module, inputs: object, num_items_in_batch: object) -> Tensor:
        """Score the next micro-batch of samples, and add the gradient of TRL's loss.

        TRL takes a sample's weight as the advantage of each token of its reply. On the first pass
        over a batch its clipping does nothing, so with the default loss the gradient is

            −Σ weight · ∇ log π(reply | prompt) / the number of reply tokens in the batch.
        """
        return super().training_step(model, inputs, num_items_in_batch)

    # Checkpoints

    def step_state(self) -> dict[str, Any]:
        return {
            "drawn": self._cases_learned_from,
            "rollouts": [asdict(rollout) for rollout in self.rollouts],
            "rule": self._rule_memory,
        }

    def restore_step_state(self, stored: Mapping[str, Any], batches: int) -> None:
        state = migrations.step_state(stored, batches * self._settings.prompts_per_generation)
        self._schedule.skip_to(state["drawn"])
        self._cases_learned_from = state["drawn"]
        self.rollouts = [Rollout(**fields) for fields in state["rollouts"]]
        self._rule_memory = state["rule"]
