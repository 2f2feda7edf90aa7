"""Trying an environment out before training, for faults that would otherwise be silent."""

import time
from collections.abc import Iterator
from contextlib import suppress

from guessgym.adapters.plain import PlainGame
from guessgym.game import Case, Game
from guessgym.rollouts import scripted, seeded_play

_JUNK = ("banana", "nan")
_CASES_FOR_JUNK, _CASES_REPLAYED = 12, 3
_SLOW_SECONDS = 0.02  # a step, spent waiting


def try_out(game: Game) -> Iterator[str]:
    """Yields warnings. An env whose steps wait is also put on threads, if it works there."""
    if game.has_examples and game.one_turn and not game.judges_batches:
        yield from _junk(game)
    if not isinstance(game, PlainGame):
        return
    cases, waited = [Case("train", n) for n in range(_CASES_REPLAYED)], _waiting()
    alone, again = ([r for case in cases for r in seeded_play(game, [case])] for _ in range(2))
    waited = (_waiting() - waited) / sum(r.metrics["turns"] for r in alone + again)
    if [r.text for r in alone] != [r.text for r in again]:
        yield (
            "The env begins differently for one seed, so a group compares unlike episodes. In "
            "reset, call super().reset(seed=seed), and draw from self.np_random."
        )
    elif alone == again and seeded_play(game, cases) != alone:
        yield (
            "Episodes change each other when they run side by side, so rewards may be wrong. Keep "
            "all state on self, not in a class or a global, and draw from self.np_random."
        )
    elif waited > _SLOW_SECONDS:
        game.use_threads(True)
        with suppress(Exception):  # it may share a connection, or use signals
            if seeded_play(game, cases) == alone or alone != again:
                return
        game.use_threads(False)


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
