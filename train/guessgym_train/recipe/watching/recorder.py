"""Evaluating the policy, and keeping a run's curves."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from statistics import fmean

from accelerate.utils import gather_object
from transformers import TrainerState

from guessgym.batching import batched
from guessgym.errors import warn
from guessgym.evaluation.statistics import curve_point
from guessgym.metrics import GRADED
from guessgym.play import openings, play
from guessgym.rollouts import Rollout, as_scored, headline_metric, record
from guessgym.terminal import note
from guessgym.types import Answer, Case, Episode, Player, Reply
from guessgym_train.engine.base import ReplySet
from guessgym_train.grpo.samples import SampleTrainer
from guessgym_train.models.hardware import return_freed_memory
from guessgym_train.models.policy import Policy
from guessgym_train.recipe.imitation.demos import without_a_demo
from guessgym_train.recipe.launch.processes import is_main_process, run_and_share_errors
from guessgym_train.recipe.policy import exact_policy
from guessgym_train.recipe.preparation import Plan
from guessgym_train.runs.dashboards.wandb_log import WandbLog
from guessgym_train.runs.folder import STAGES, RunFolder, saving
from guessgym_train.runs.record import BestOnValidation, Progress, TrainScore

_EPISODES_AT_ONCE = 60  # Evaluating more would set the run's peak of memory.
_FEWEST_TRAIN_ROWS = 20  # Stages are compared on at least so many rows of train,
_MOST_TRAIN_ROWS = 100  # and on at most so many.
_SOLVED_SHARE = 0.98


class Recorder:
    """Every process calls it alike, and only the main one writes and logs."""

    def __init__(self, policy: Policy, plan: Plan, folder: RunFolder, started: float) -> None:
        self.game = plan.game
        self.settings = plan.settings
        self.folder = folder
        self.wandb = WandbLog(plan.game, plan.settings.log_rows)
        self.trainer: SampleTrainer | None = None  # GRPO's, once it has begun.

        self._policy = policy
        self._plan = plan
        self._started = started
        self._held_out = plan.held_out
        self._validation = [Case("train", position) for position in plan.train_rows.validation]
        self._sample = [] if self._validation else _sample_of_practice(plan)

        # Checkpoints keep these.
        self.history: list[dict[str, float]] = []
        self.step_seconds: list[float] = []
        self.train_scores: dict[str, TrainScore] = {}
        self.stopped_early_from: int | None = None
        self._best: BestOnValidation | None = None

        # One rollout of each kind that has been seen is enough to tell what the headline is.
        self._kinds_seen: dict[tuple[bool, bool], Rollout] = {}

    @property
    def headline(self) -> str:
        """Return the metric that scores lead with. It is the reward, once that proves graded."""
        return headline_metric(self.game.success_metric, list(self._kinds_seen.values()))

    @property
    def seconds(self) -> float:
        """Return how long the run has taken, also before it was resumed."""
        return time.monotonic() - self._started

    def progress(self) -> Progress:
        """Return what a checkpoint keeps of the run so far."""
        return Progress(
            seconds=self.seconds,
            history=self.history,
            step_seconds=self.step_seconds,
            best=self._best,
            train_scores=self.train_scores,
            stopped_early_from=self.stopped_early_from,
        )

    def restore(self, progress: Progress) -> None:
        """Go on from what a checkpoint kept."""
        self._started -= progress.seconds
        self.history = list(progress.history)
        self.step_seconds = list(progress.step_seconds)
        self._best = progress.best
        self.train_scores = dict(progress.train_scores)
        self.stopped_early_from = progress.stopped_early_from

    def scored(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Return the rollouts with the metrics that scores show, and notice a graded reward."""
        for rollout in rollouts:
            self._kinds_seen[GRADED in rollout.metrics, rollout.truncated] = rollout
        return as_scored(rollouts, self.headline)

    def record(self, step: int, point: dict[str, float]) -> None:
        """Add a point to the curves."""
        point = {"step": step, **point}
        if self.history:
            latest = self.history[-1]
            if latest["step"] == step and latest.keys() == point.keys():
                self.history.pop()  # A finished stage is scored again when it is resumed.
        self.history.append(point)
        self.wandb.log(point)

    def evaluate(self, step: int, stage: str | None = None) -> None:
        """Score eval and validation greedily. At the end of a `stage`, score rows of train too."""
        with self._evaluating() as policy:
            played = {
                "eval": self._play(policy, self._held_out),
                "validation": self._play(policy, self._validation),
            }
            if stage:
                self._score_on_train(
                    stage, played["validation"] or self._play(policy, self._sample)
                )
        self.scored([*played["eval"], *played["validation"]])
        if not is_main_process():
            return
        if stage:
            self.folder.write_stage(stage, played["eval"])

        by_split = {split: self.scored(rollouts) for split, rollouts in played.items() if rollouts}
        if not by_split:
            return
        point: dict[str, float] = {}
        for split, rollouts in by_split.items():
            point |= curve_point(split, rollouts)
        self.record(step, point)
        first_split = next(iter(by_split))
        self.wandb.log_evaluation(step, first_split, by_split[first_split], self.headline)

        when = STAGES[stage] if stage else f"step {step}"
        figures = [f"{split} {point[f'{split}/{self.headline}']:.3f}" for split in by_split]
        note(f"{self.headline}, {when}: {', '.join(figures)}")
        if self.settings.keep_best and "validation" in by_split:
            self._keep_if_best(step, point[f"validation/{self.headline}"])

    def _score_on_train(self, stage: str, rollouts: Sequence[Rollout]) -> None:
        """Keep the stage's score on the rows of train by which stages are compared."""
        if not rollouts:
            return
        self.scored(rollouts)
        successes = [rollout.metrics[self.game.success_metric] for rollout in rollouts]
        rewards = [rollout.reward for rollout in rollouts]
        is_graded = self.headline == "reward"
        # If the rewards of right replies differ, as by their length, there is more to learn.
        at_the_top = [
            success >= 1 and reward == max(rewards)
            for success, reward in zip(successes, rewards, strict=True)
        ]
        self.train_scores[stage] = TrainScore(
            examples=len(rollouts),
            success=fmean(successes),
            reward=fmean(rewards),
            is_solved=not is_graded and fmean(at_the_top) >= _SOLVED_SHARE,
        )

    def best_stage(self, stages: Sequence[str]) -> str | None:
        """Return the one that did best on rows of train. Of equals, it is the latest."""

        def score(stage: str) -> float:
            found = self.train_scores[stage]
            return found.reward if self.headline == "reward" else found.success

        scored = [stage for stage in stages if stage in self.train_scores]
        return max(reversed(scored), key=score, default=None)

    def fixed_openings(self) -> dict[str, list[Rollout]]:
        """Score the same model with its first replies made for it, and held to an answer then."""
        choices = self.game.choices
        if not choices.fixed_openings:
            return {}
        baselines = {}
        with self._evaluating() as policy:
            limit = self.settings.max_completion_length
            answers = ReplySet(policy.codec.reply(answer) for answer in choices.answers)
            answering = policy.player(limit, allowed=answers if choices.answers else None)
            for name, moves in choices.fixed_openings.items():
                player = partial(_after_moves, moves, answering)
                baselines[f"model, {name}"] = self._play(policy, self._held_out, player)
        return baselines

    def base_with_schemas(self) -> dict[str, list[Rollout]]:
        """Score the untrained model on the tools' whole schemas, if the run lists them briefly.

        It has never seen the brief list, so its score on that one would flatter the run.
        """
        codec = self._plan.codec_with_schemas
        own_template = self._policy.codec.tokenizer.chat_template
        if codec is None or codec.tokenizer.chat_template == own_template:
            return {}
        with self._evaluating() as policy:
            base = Policy(
                policy.engine,
                codec,
                constrain=self.settings.constrain,
                reply_form=self.game.reply_form,
            )
            return {"base, whole schemas": self._play(base, self._held_out)}

    def unconstrained(self) -> list[Rollout]:
        """Score eval as a server that does not constrain would, if constraints apply at all."""
        first = openings(self.game, self._held_out[:_EPISODES_AT_ONCE])
        has_grammar = self.game.reply_form or any(episode.tools for episode in first)
        if not (self.settings.constrain and has_grammar):
            return []
        with self._evaluating() as policy:
            return self.scored(self._play(policy.unconstrained(), self._held_out))

    def _keep_if_best(self, step: int, score: float) -> None:
        if self._best is None or score > self._best.validation:
            self._best = BestOnValidation(step=step, validation=score)
            with saving(self.folder.path / "best"):
                model = self._policy.model
                model.save_pretrained(self.folder.path / "best", selected_adapters=["default"])

    @contextmanager
    def _evaluating(self) -> Iterator[Policy]:
        """Give the exact policy in evaluation mode, and free its memory afterwards."""
        with exact_policy(self._policy, self._plan) as policy:
            policy.model.eval()
            yield policy
            policy.model.train()
            _free_memory(policy)

    def _play(
        self, policy: Policy, cases: Sequence[Case], player: Player | None = None
    ) -> list[Rollout]:
        """Play the cases, by default greedily, and return their rollouts in order."""
        player = player or policy.player(self.settings.max_completion_length)
        # The shares are equal, since processes with sharded weights must generate in step.
        processes = self.settings.world_size
        padding = list(cases[:1]) * (-len(cases) % processes)
        share = [*cases, *padding][self.settings.process_index :: processes]
        own = run_and_share_errors(partial(self._play_share, policy, share, player))
        by_case = dict(gather_object(own))

        unscored = len(cases) - len(by_case)
        if unscored:
            warn(f"{unscored} of {len(cases)} held-out episodes got no reward, and are left out.")
        return [by_case[case] for case in cases if case in by_case]

    def _play_share(
        self, policy: Policy, cases: Sequence[Case], player: Player
    ) -> list[tuple[Case, Rollout]]:
        # Before GRPO, a reward that reads the trainer's state sees it at its step 0.
        state = TrainerState(max_steps=max(self.settings.max_steps, 1))
        if self.trainer:
            state = self.trainer.state

        played = []
        for batch in batched(cases, _EPISODES_AT_ONCE):
            _free_memory(policy)
            for episode in play(self.game, batch, player, trainer_state=state):
                if not episode.unscored:
                    played.append((episode.case, record(self.game, episode)))
        return played


def _free_memory(policy: Policy) -> None:
    policy.engine.reset()
    return_freed_memory()


def _sample_of_practice(plan: Plan) -> list[Case]:
    """Return rows of train on which to compare stages. A demo's own row would flatter the demos."""
    limit = plan.settings.max_eval_examples
    count = _MOST_TRAIN_ROWS if limit < 0 else min(max(limit, _FEWEST_TRAIN_ROWS), _MOST_TRAIN_ROWS)
    practice = plan.train_rows.practice
    positions = without_a_demo(practice, plan.demos, plan.game) or practice
    return plan.game.sample_among("train", positions, count)


def _after_moves(
    moves: Sequence[str], then: Player, episodes: Sequence[Episode], answer: Answer
) -> None:
    """Be a player that makes `moves` first, and leaves the rest to `then`."""
    turn = len(episodes[0].turns)
    if turn >= len(moves):
        then(episodes, answer)
        return
    for episode in episodes:
        answer(episode, Reply(moves[turn]))
