"""weight = √(visits · spread) · π(move) w(move) / Σ π w, on each state that the policy has met.

That is the gradient of log Σ π w, where w = exp((Q − max Q) / τ) and spread = max Q − min Q. So the
policy may pick whichever good move it finds easiest. τ is the standard error of max Q, within a
range of the spread. Q comes from `ActionValues`, and most of its counts from cheap episodes, which
replay part of the policy's and go on without it.

This is policy iteration on sampled rewards more than it is GRPO. It assumes that the env lists its
legal replies, that what the policy is shown is the whole state, and that later play will be good.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from scipy.special import softmax

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.action_values import ActionValues
from guessgym_train.recipe.rules import Group, Step

RANDOM_MOVES = 0.05  # of the policy's own, so that it meets the states beside its habits
_COLDEST, _WARMEST = 0.01, 0.05  # τ, as shares of the spread
_NEGLIGIBLE = 0.01
_ROUNDS, _EPISODES_A_ROUND, _MOST_SECONDS = 8, 120, 2  # of cheap episodes; a slow env gets fewer
_DETOURS = 0.15  # of their moves, where all have been tried
_PROMISING = 0.8  # of their departures from the policy; the others are random


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    played, table = [e for group in groups for e in group], ActionValues(step.memory)
    # Where a game's states come again, other seeds tell of them too, and at no cost to the model.
    recurs = all(group[0].moves[0].state in table for group in groups if group[0].moves)
    table.count((episode.case, episode.moves) for episode in played)
    _explore(table, [episode for episode in played if episode.moves], recurs, step)
    table.settle()
    visits = Counter(move.state for episode in played for move in episode.moves)
    lessons = []  # each with its row, prompt, weight and good moves
    for row, episode in enumerate(played):
        for (prompt, _), (state, legal, *_) in zip(episode.turns, episode.moves, strict=False):
            if not (count := visits.pop(state, 0)):
                continue
            spread, moves = _good_moves(table, state, legal)
            if moves:
                good = {step.reply(move): log_w for move, log_w in moves.items()}
                lessons.append((row, prompt, math.sqrt(count * spread), good))
    table.forget_oldest()
    rivals = [(prompt, reply) for _, prompt, _, good in lessons if len(good) > 1 for reply in good]
    logprobs = dict(zip(rivals, step.score(rivals), strict=True))
    result = [list[Sample]() for _ in played]
    for row, prompt, weight, good in lessons:
        shares = softmax([gap + logprobs.get((prompt, reply), 0) for reply, gap in good.items()])
        pairs = zip(good, shares.tolist(), strict=True)
        result[row] += [
            Sample(prompt, r, weight * share) for r, share in pairs if share >= _NEGLIGIBLE
        ]
    return result


def _good_moves(
    table: ActionValues, state: int, legal: Sequence[str]
) -> tuple[float, dict[str, float]]:
    """The spread, and log w of the moves that count. There are none if all are worth the same."""
    values = table.lower(state, legal)
    if not values or (spread := max(values.values()) - min(values.values())) < 1e-9:
        return 0.0, {}
    best = max(values, key=values.__getitem__)
    tau = min(max(table.standard_error(state, best), _COLDEST * spread), _WARMEST * spread)
    gaps = {move: (q - values[best]) / tau for move, q in values.items()}
    return spread, {move: gap for move, gap in gaps.items() if gap > math.log(_NEGLIGIBLE)}


def _explore(table: ActionValues, played: Sequence[Any], recurs: bool, step: Step) -> None:
    rng, started = random.Random(str([episode.case for episode in played])), time.monotonic()

    def choose(state: int, legal: Sequence[str]) -> str:
        values = table.upper(state, legal)
        if untried := [move for move in legal if move not in values]:
            return rng.choice(untried)
        return rng.choice(legal) if rng.random() < _DETOURS else max(values, key=values.__getitem__)

    for _ in range(_ROUNDS * bool(played)):
        starts = []
        for episode in rng.choices(played, k=_EPISODES_A_ROUND):
            *before, turn = episode.moves[: rng.randrange(len(episode.moves)) + 1]
            others = [move for move in turn.legal if move != turn.move] or turn.legal
            pick = partial(choose, turn.state) if rng.random() < _PROMISING else rng.choice
            other = [pick(others)] if others else []
            case = step.draw(rng) if recurs and rng.random() < 0.5 else episode.case
            starts.append((case, [move.move for move in before] + other))
        table.count(zip((case for case, _ in starts), step.replay(starts, choose), strict=True))
        if time.monotonic() - started > _MOST_SECONDS:
            break
