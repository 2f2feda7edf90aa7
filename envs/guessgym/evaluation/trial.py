"""Trying an environment out before training, for faults that would otherwise be silent."""

import time
from collections.abc import Iterator
from contextlib import suppress

from guessgym.adapters.plain import PlainGame
from guessgym.game import Game
from guessgym.rollouts import Rollout, scripted, seeded_play
from guessgym.types import Case

_JUNK = ("banana", "nan")
_CASES_FOR_JUNK = 12
_REPLAYED = [Case("train", position) for position in range(3)]
_SLOW_SECONDS = 0.02  # a step, spent waiting


def try_out(game: Game) -> Iterator[str]:
    """Yield a warning for each fault that playing a few episodes shows."""
    if game.has_examples and game.one_turn and not game.judge:
        yield from _junk(game)
    if not isinstance(game, PlainGame):
        return
    alone = _one_by_one(game)
    again = _one_by_one(game)
    if [r.text for r in alone] != [r.text for r in again]:
        yield (
            "The env begins differently for one seed, so a group compares unlike episodes. In "
            "reset, call super().reset(seed=seed), and draw from self.np_random."
        )
    elif alone == again and seeded_play(game, _REPLAYED) != alone:
        yield (
            "Episodes change each other when they run side by side, so rewards may be wrong. Keep "
            "all state on self, not in a class or a global, and draw from self.np_random."
        )


def on_threads_if_it_waits(game: Game) -> Game:
    """Return the game with its envs on threads, if its steps wait and it plays alike there."""
    if not isinstance(game, PlainGame):
        return game
    before = _waiting()
    alone = _one_by_one(game)
    steps = sum(rollout.metrics["turns"] for rollout in alone)
    if (_waiting() - before) / steps <= _SLOW_SECONDS:
        return game

    threaded = game.on_threads()
    with suppress(Exception):  # It may share a connection, or use signals.
        is_random = _one_by_one(game) != alone
        if seeded_play(threaded, _REPLAYED) == alone or is_random:
            game.close()
            return threaded
    threaded.close()
    return game


def _one_by_one(game: Game) -> list[Rollout]:
    return [rollout for case in _REPLAYED for rollout in seeded_play(game, [case])]


def _waiting() -> float:
    return time.monotonic() - time.process_time()


def _junk(game: Game) -> Iterator[str]:
    cases = [Case("train", n) for n in range(min(game.size("train"), _CASES_FOR_JUNK))]
    for junk in _JUNK:
        played = scripted(game, cases, lambda _, junk=junk: str(game.typed(junk)))  # type: ignore[misc]
        if paid := sum(
            r.metrics[game.success_metric] >= 1 and junk not in r.answer.lower() for r in played
        ):
            yield f"The junk reply {junk!r} earns full reward on {paid} of {len(played)} rows."
