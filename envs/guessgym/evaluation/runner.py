"""Evaluate a player on a game's cases."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any, NotRequired

from guessgym.batching import batched
from guessgym.clients.api import ServiceError
from guessgym.clients.player import ApiPlayer
from guessgym.errors import InputError
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.intervals import Estimate
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import LabelScores, Summary, by_label, estimates, summarize
from guessgym.evaluation.trial import on_threads_if_it_waits
from guessgym.game import Game
from guessgym.play import play
from guessgym.rollouts import Rollout, as_scored, headline_metric, record
from guessgym.secrets import masked
from guessgym.terminal import progress_bar
from guessgym.types import Case, Episode, Player

_ERROR_MESSAGES_KEPT = 5

_Key = tuple[str, int]  # An example's id, and the number of the repeat.


class EvaluationReport(Summary):
    """The report of `guessgym eval --json`, apart from the names that the command adds."""

    success_metric: str  # It is "reward" where rewards are graded.
    examples: int
    baselines: dict[str, dict[str, Estimate]]
    usage: dict[str, int]  # The tokens that an API counted.
    errors: int
    error_messages: dict[str, int]
    unscored: int
    cut_off: int
    refused: int
    truncated: int
    # Only a game whose answers are a fixed set of labels has these.
    macro_f1: NotRequired[float | None]
    labels: NotRequired[dict[str, LabelScores]]


def evaluate(
    game: Game,
    cases: Sequence[Case],
    player: Player,
    batch: int,
    repeats: int = 1,
    saved: SavedEvaluation | None = None,
    other_baselines: Mapping[str, Sequence[str]] | None = None,
) -> tuple[dict[str, Any], list[Rollout]]:
    """Play each case `repeats` times, and return an `EvaluationReport` and the rollouts.

    What `saved` holds is not played again, and what is played is added to it. A failed call is an
    error, and is never scored. The rollouts keep all their metrics, also those that the report
    leaves out. The game's envs are closed afterwards.
    """
    with ExitStack() as stack:
        stack.callback(game.close)
        if not cases:
            raise InputError("The split has no examples.")
        split = cases[0].split
        # A step on a thread is recorded only once every reply of its turn has come. An API's
        # replies cost money, so each is stepped and saved at once.
        if not isinstance(player, ApiPlayer):
            game = on_threads_if_it_waits(game, split)
            stack.callback(game.close)

        # Baselines come first, so that a broken env stops us before any cost. Most of them are
        # fitted to train, and so mean nothing there.
        baselines = baseline_rollouts(game, cases, other_baselines) if split == "eval" else {}
        evaluation = _Evaluation(game, cases, repeats, player, saved)
        evaluation.play_missing(batch)
        return dict(evaluation.report(baselines)), evaluation.rollouts()


class _Evaluation:
    """The episodes that are wanted, and what has become of them so far."""

    def __init__(
        self,
        game: Game,
        cases: Sequence[Case],
        repeats: int,
        player: Player,
        saved: SavedEvaluation | None,
    ) -> None:
        self._game = game
        self._player = player
        self._saved = saved
        self._examples = len(cases)
        self._wanted: dict[_Key, Case] = {}
        for case in cases:
            example = game.example(case.split, case.position)
            for repeat in range(repeats):
                self._wanted[example.id, repeat] = case._replace(repeat=repeat)

        earlier = saved.rollouts() if saved else []
        self._done = {(rollout.id, rollout.repeat): rollout for rollout in earlier}
        self._unscored = 0
        # An API's player keeps these counts as it plays. A local model has none.
        self._failures: Counter[str] = Counter()
        self._usage: Mapping[str, int] = {}
        if isinstance(player, ApiPlayer):
            self._failures = player.failures
            self._usage = player.usage

    def play_missing(self, batch_size: int) -> None:
        """Play the episodes that have no rollout yet, until a service refuses all further calls."""
        missing = self._missing()
        with progress_bar() as progress:
            bar = progress.add_task("Evaluating", total=len(missing))

            def on_end(episode: Episode) -> None:
                progress.advance(bar)
                self._keep(episode)

            try:
                for cases in batched(missing, batch_size):
                    play(self._game, cases, self._player, on_end)
                    progress.log_now_and_then(bar)
            except ServiceError as error:
                never_played = len(self._missing()) - self._failures.total() - self._unscored
                self._failures[str(error)] += never_played

    def rollouts(self) -> list[Rollout]:
        """Return the rollouts in the order of the cases, whatever order they ended in."""
        return [self._done[key] for key in self._wanted if key in self._done]

    def report(self, baselines: Mapping[str, Sequence[Rollout]]) -> EvaluationReport:
        """Return the scores of the player and of the baselines, under one headline."""
        played = self.rollouts()
        headline = headline_metric(
            self._game.success_metric, [*played, *chain(*baselines.values())]
        )
        scored = as_scored(played, headline)
        report: EvaluationReport = {
            "success_metric": headline,
            "examples": self._examples,
            **summarize(scored, headline),
            "baselines": {
                name: estimates(as_scored(rollouts, headline))
                for name, rollouts in baselines.items()
            },
            "unscored": self._unscored,
            "usage": dict(self._usage),
            "errors": self._failures.total(),
            "error_messages": self._error_messages(),
            "cut_off": len([rollout for rollout in scored if rollout.cut_off]),
            "refused": len([rollout for rollout in scored if rollout.refused]),
            "truncated": len([rollout for rollout in scored if rollout.truncated]),
        }
        if self._game.classes:
            label_report = by_label(scored)
            report["macro_f1"] = label_report["macro_f1"]
            report["labels"] = label_report["labels"]
        return report

    def _missing(self) -> list[Case]:
        return [case for key, case in self._wanted.items() if key not in self._done]

    def _keep(self, episode: Episode) -> None:
        if episode.unscored:
            self._unscored += 1
            return
        rollout = record(self._game, episode)
        self._done[rollout.id, rollout.repeat] = rollout
        if self._saved:
            self._saved.add(rollout)

    def _error_messages(self) -> dict[str, int]:
        """Count the commonest errors. A service may quote a key in one."""
        counts: Counter[str] = Counter()
        for message, count in self._failures.items():
            counts[masked(message)] += count
        return dict(counts.most_common(_ERROR_MESSAGES_KEPT))
