"""Try an environment out before it is used, for faults that would otherwise be silent."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from guessgym.adapters.plain import PlainGame
from guessgym.game import Game
from guessgym.rollouts import Rollout, scripted, seeded_play
from guessgym.types import Case

_JUNK_REPLIES = ("banana", "nan")
_CASES_FOR_JUNK = 12
_CASES_REPLAYED = 3
_SLOW_SECONDS = 0.02  # A step is slow if it spends longer than this on waiting.


def try_out(game: Game) -> Iterator[str]:
    """Yield a warning for each fault that playing a few episodes shows."""
    if game.has_examples and game.one_turn and not game.judge:
        for junk in _JUNK_REPLIES:
            yield from _paid_junk(game, junk)
    if isinstance(game, PlainGame):
        yield from _unlike_replays(game)


def on_threads_if_it_waits(game: Game, split: str = "train") -> Game:
    """Return the game with its envs on threads, if its steps wait and it plays alike there.

    The caller closes the game that is returned.
    """
    if not isinstance(game, PlainGame):
        return game
    cases = _first_cases(split)
    threaded = game.on_threads()
    # On threads, an env may fail because it shares a connection, or uses signals. If it fails
    # without them too, the caller meets that error in its own episodes.
    with suppress(Exception), ExitStack() as unless_chosen:
        unless_chosen.callback(threaded.close)
        if _gains_from_threads(game, threaded, cases):
            unless_chosen.pop_all()
            game.close()
            return threaded
    return game


def _gains_from_threads(game: Game, threaded: Game, cases: Sequence[Case]) -> bool:
    """Say whether the steps mostly wait, and threads leave the episodes as they are."""
    waited_before = _seconds_waited()
    alone = _one_by_one(game, cases)
    waited = _seconds_waited() - waited_before
    steps = sum(rollout.metrics["turns"] for rollout in alone)
    if waited <= _SLOW_SECONDS * steps:
        return False
    if seeded_play(threaded, cases) == alone:
        return True
    differs_without_threads_too = _one_by_one(game, cases) != alone
    return differs_without_threads_too


def _seconds_waited() -> float:
    """Read a clock that runs only while this process does not compute."""
    return time.monotonic() - time.process_time()


def _unlike_replays(game: Game) -> Iterator[str]:
    """Warn if an episode depends on more than its seed and its replies."""
    cases = _first_cases("train")
    alone = _one_by_one(game, cases)
    again = _one_by_one(game, cases)
    if [rollout.text for rollout in alone] != [rollout.text for rollout in again]:
        yield (
            "The env begins differently for one seed, so a group compares unlike episodes. In "
            "reset, call super().reset(seed=seed), and draw from self.np_random."
        )
    elif alone == again and seeded_play(game, cases) != alone:
        yield (
            "Episodes change each other when they run side by side, so rewards may be wrong. Keep "
            "all state on self, not in a class or a global, and draw from self.np_random."
        )


def _paid_junk(game: Game, junk: str) -> Iterator[str]:
    """Warn if the reply `junk` succeeds where it is not the answer."""
    cases = _first_cases("train", min(game.size("train"), _CASES_FOR_JUNK))
    reply = str(game.typed(junk))
    played = scripted(game, cases, lambda episode: reply)
    paid = [
        rollout
        for rollout in played
        if rollout.metrics[game.success_metric] >= 1 and junk not in rollout.answer.lower()
    ]
    if paid:
        yield f"The junk reply {junk!r} earns full reward on {len(paid)} of {len(played)} rows."


def _first_cases(split: str, count: int = _CASES_REPLAYED) -> list[Case]:
    return [Case(split, position) for position in range(count)]


def _one_by_one(game: Game, cases: Sequence[Case]) -> list[Rollout]:
    return [rollout for case in cases for rollout in seeded_play(game, [case])]
