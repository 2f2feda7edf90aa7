"""The source of GRPO's samples: the policy plays a batch of episodes, and a rule weighs them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object

from guessgym.data.splits import grouped
from guessgym.episode import play
from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.rollouts import Rollout, record, success_of
from guessgym.types import Case, Episode
from guessgym_train.engine.base import Pair, ReplySet, Tokens
from guessgym_train.grpo.samples import Row, SampleTrainer
from guessgym_train.models.policy import Policy, likely_replies
from guessgym_train.recipe.exploration import Explorer
from guessgym_train.recipe.processes import together
from guessgym_train.recipe.replays import moves_of, replay
from guessgym_train.recipe.rules import Move, RuleSettings, Trajectory, find_rule
from guessgym_train.recipe.schedule import Schedule

_FREE_PLAY_EVERY = 5  # steps


@dataclass(frozen=True)
class CollectorSettings:
    rule: RuleSettings
    prompts_per_generation: int
    num_generations: int
    max_completion_length: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float | None
    sample_candidates: bool
    explore_failed_groups: bool
    mask_truncated_completions: bool
    use_vllm: bool


class _Place(NamedTuple):
    """One place in a group."""

    own: Rollout  # as the policy played it
    trained: Trajectory  # after exploration
    cut_off: bool
    unscored: bool


@dataclass
class _Step:
    settings: RuleSettings
    progress: float
    memory: dict[Any, Any]
    _policy: Policy
    _game: Game
    _schedule: Schedule
    _trainer: SampleTrainer
    _owned: set[tuple[Pair, ...]]  # the episodes whose prefixes this process has

    def logprobs(self, episodes: Sequence[Trajectory]) -> list[float]:
        pairs = [
            pair for episode in episodes if episode.turns in self._owned for pair in episode.turns
        ]
        known = dict(gather_object(list(zip(pairs, self.score(pairs), strict=True))))
        return [sum(known[pair] for pair in episode.turns) for episode in episodes]

    def score(self, pairs: Sequence[Pair]) -> list[float]:
        with self._trainer.gathered_weights():
            return self._policy.engine.logprobs(pairs) if pairs else []

    def reply(self, text: str) -> Tokens:
        return self._policy.codec.reply(text)

    def draw(self, rng: Random) -> Case:
        return Case("train", rng.choice(self._schedule.positions))

    def replay(self, starts: Any, choose: Any) -> list[tuple[Move, ...]]:
        return replay(self._game, starts, choose)


class Collector:
    """`rollouts` is the latest batch as the policy played it, before any exploration.

    While it samples among candidates, `free_rollouts` gathers greedy, unrestricted play at times.
    """

    def __init__(
        self, policy: Policy, game: Game, schedule: Schedule, settings: CollectorSettings
    ) -> None:
        self._policy, self._game, self.schedule, self._settings = policy, game, schedule, settings
        self._rule, self._before_step = find_rule(settings.rule.objective), schedule.state()
        self.rollouts, self.free_rollouts = list[Rollout](), list[Rollout]()
        self.learning_share = 1.0  # of groups that give a gradient
        self.unscored_share, self._memory = 0.0, dict[Any, Any]()
        self._allowed = self._explorer = None
        # vLLM's log-probabilities belong to the replies that it sampled.
        if settings.sample_candidates and len(game.choices.answers) > 1 and not settings.use_vllm:
            self._allowed = ReplySet(likely_replies(game, policy.codec))
        if self._allowed and settings.explore_failed_groups:
            openings = settings.rule.objective == "likelihood"
            self._explorer = Explorer(game, policy.codec, settings.max_completion_length, openings)

    def rows(self, trainer: SampleTrainer) -> list[Row]:
        size, random_state = self._settings.num_generations, torch.get_rng_state()
        try:
            mine, free = together(lambda: self._play(trainer))
        except Exception:  # so that a checkpoint taken now stands before this step
            torch.set_rng_state(random_state)
            raise
        places: list[_Place] = gather_object(mine)
        owned, numbers = {place.trained.turns for place in mine}, range(len(places))
        rows_of = grouped(
            (row for row in numbers if not places[row].unscored), lambda row: row // size
        )
        if not rows_of:
            raise InputError(
                "The rewards gave None for a whole batch, so there is nothing to learn."
            )
        self.rollouts = [place.own for place in places if not place.unscored]
        self.unscored_share = 1 - len(self.rollouts) / len(places)
        self.free_rollouts += gather_object(free)
        self.schedule.observe([[places[row].own for row in rows] for rows in rows_of])
        progress = trainer.state.global_step / trainer.args.max_steps
        step = _Step(
            self._settings.rule,
            progress,
            self._memory,
            self._policy,
            self._game,
            self.schedule,
            trainer,
            owned,
        )
        groups = [[places[row].trained for row in rows] for rows in rows_of]
        weighed = self._rule.samples(groups, step)
        self._before_step = self.schedule.state()
        samples = dict(zip((row for rows in rows_of for row in rows), weighed, strict=True))
        self.learning_share = fmean(
            any(s.weight for row in rows for s in samples[row]) for rows in rows_of
        )
        masks = self._settings.mask_truncated_completions
        return [
            Row(
                [] if masks and place.cut_off else samples.get(row, []),
                place.trained.reward,
                place.own.text,
            )
            for row, place in enumerate(places)
        ]

    def state(self) -> dict[str, Any]:
        rollouts = list(map(asdict, self.rollouts))
        return {"schedule": self._before_step, "rollouts": rollouts, "rule": self._memory}

    def restore(self, state: dict[str, Any] | None, batches: int) -> None:
        drawn = {"drawn": batches * self._settings.prompts_per_generation, "spreads": {}}
        self.schedule.restore(**(state["schedule"] if state else drawn))
        self.rollouts = [Rollout(**each) for each in state["rollouts"]] if state else []
        self._memory = (state or {}).get("rule", {})
        self._before_step = self.schedule.state()

    def _play(self, trainer: SampleTrainer) -> tuple[list[_Place], list[Rollout]]:
        """This process's part of the batch, so a group may begin in another's."""
        game, settings, size = self._game, self._settings, self._settings.num_generations
        drawn = self.schedule.take(settings.prompts_per_generation)
        count = len(drawn) * size // trainer.accelerator.num_processes
        first, most = trainer.accelerator.process_index * count, settings.max_completion_length
        cases = [drawn[row // size] for row in range(first, first + count)]
        randomness = {n: getattr(settings, n) for n in ("temperature", "top_k", "top_p", "min_p")}
        randomness["random_moves"] = getattr(self._rule, "RANDOM_MOVES", 0.0)
        own = play(
            game,
            cases,
            self._policy.player(most, trainer.sample, self._allowed, **randomness),
            trainer_state=trainer.state,
        )
        groups = grouped(own, lambda episode: (first + episode.row) // size)
        trained = [e for g in groups for e in (self._explorer.explored(g) if self._explorer else g)]
        places, free = list(map(self._place, own, trained)), []
        if self._allowed and (trainer.state.global_step + 1) % _FREE_PLAY_EVERY == 0:
            free = play(game, cases[::size], self._policy.player(most, trainer.sample))
        return places, [record(game, episode) for episode in free]

    def _place(self, own: Episode, trained: Episode) -> _Place:
        turns = tuple(turn.reply.sampled for turn in trained.turns if turn.reply.sampled)
        moves = moves_of(trained) if any(turn.legal for turn in trained.turns) else ()
        success = success_of(self._game, trained)
        trajectory = Trajectory(turns, trained.reward, success, trained.case, moves)
        cut_off = any(reply[-1] not in self._policy.stop_tokens for _, reply in turns)
        return _Place(record(self._game, own), trajectory, cut_off, own.unscored)
