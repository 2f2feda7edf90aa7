"""Evaluating a player on held-out cases."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from guessgym.clients.api import ServiceError
from guessgym.episode import play
from guessgym.errors import InputError
from guessgym.evaluation.baselines import baseline_rollouts
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.evaluation.statistics import by_label, estimates, summarize
from guessgym.game import Game
from guessgym.rollouts import Rollout, record
from guessgym.terminal import progress_bar
from guessgym.types import Case, Episode, Player


def evaluate(
    game: Game,
    cases: Sequence[Case],
    player: Player,
    batch: int,
    repeats: int = 1,
    saved: SavedEvaluation | None = None,
    other_baselines: Mapping[str, Sequence[str]] | None = None,
) -> tuple[dict[str, Any], list[Rollout]]:
    """With the report of `guessgym eval --json`. A failed call is an error, and is never scored."""
    if not cases:
        raise InputError("The split has no examples.")
    on_eval = cases[0].split == "eval"  # most baselines are fitted to train
    baselines = (
        baseline_rollouts(game, cases, other_baselines) if on_eval else {}
    )  # before any cost
    done = {(r.id, r.repeat): r for r in saved.rollouts()} if saved else {}
    wanted = {
        (game.example(case.split, case.position).id, repeat): case._replace(repeat=repeat)
        for case in cases
        for repeat in range(repeats)
    }
    missing = [case for key, case in wanted.items() if key not in done]
    failures: Any = getattr(player, "failures", Counter())
    unscored: list[str] = []
    with progress_bar() as progress:
        bar = progress.add_task("Evaluating", total=len(missing))

        def keep(episode: Episode) -> None:
            progress.advance(bar)
            if episode.unscored:
                return unscored.append(episode.example.id)
            rollout = done[episode.example.id, episode.case.repeat] = record(game, episode)
            if saved:
                saved.add(rollout)

        try:
            for start in range(0, len(missing), batch):
                play(game, missing[start : start + batch], player, keep)
                progress.log_now_and_then(bar)
        except ServiceError as error:
            failures[str(error)] += (
                sum(key not in done for key in wanted) - failures.total() - len(unscored)
            )
    rollouts = [done[key] for key in wanted if key in done]
    report = {
        "success_metric": game.success_metric,
        "examples": len(cases),
        **summarize(rollouts, game.success_metric),
        **(by_label(rollouts) if game.classes else {}),
        "baselines": {name: estimates(played) for name, played in baselines.items()},
        "unscored": len(unscored),
        "usage": dict(getattr(player, "usage", {})),
        "errors": failures.total(),
        "error_messages": dict(failures.most_common(5)),
        **{
            count: sum(getattr(rollout, count) for rollout in rollouts)
            for count in ("cut_off", "refused", "truncated")
        },
    }
    return report, rollouts
