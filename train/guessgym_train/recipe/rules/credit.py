"""weight = √(visits · spread) · π(move) w(move) / Σ π w, on each state that the policy has met.

That is the gradient of log Σ π w, where w = exp((Q − max Q) / spread / τ), spread = max Q − min Q.
So the policy may pick whichever good move it finds easiest. Q comes from `ActionValues`, and most
of its counts from cheap episodes, which replay part of the policy's and go on without it.

This is policy iteration on sampled rewards more than it is GRPO. It assumes that the env lists its
legal replies, that what the policy is shown is the whole state, and that later play will be good.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from scipy.special import softmax

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.action_values import ActionValues
from guessgym_train.recipe.rules import Group, Step

RANDOM_MOVES = 0.05  # of the policy's own, so that it meets the states beside its habits
_TEMPERATURE, _NEGLIGIBLE = 0.05, 0.01
_ROUNDS, _EPISODES_A_ROUND, _MOST_SECONDS = 8, 120, 2  # of cheap episodes; a slow env gets fewer
_DETOURS = 0.15  # of their moves, where all have been tried
_OPTIMISM = 1.5  # standard errors, so that a move with an unlucky start is tried again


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
            values, count = table.of(state, legal), visits.pop(state, 0)
            if count and values and (spread := max(values.values()) - min(values.values())) > 1e-9:
                gaps = {
                    m: (q - max(values.values())) / spread / _TEMPERATURE for m, q in values.items()
                }
                good = {
                    step.reply(m): gap for m, gap in gaps.items() if gap > math.log(_NEGLIGIBLE)
                }
                lessons.append((row, prompt, math.sqrt(count * spread), good))
    table.forget_oldest()
    rivals = [(prompt, reply) for _, prompt, _, good in lessons if len(good) > 1 for reply in good]
    logprobs, result = (
        dict(zip(rivals, step.score(rivals), strict=True)),
        [list[Sample]() for _ in played],
    )
    for row, prompt, weight, good in lessons:
        shares = softmax([gap + logprobs.get((prompt, reply), 0) for reply, gap in good.items()])
        pairs = zip(good, shares.tolist(), strict=True)
        result[row] += [
            Sample(prompt, r, weight * share) for r, share in pairs if share >= _NEGLIGIBLE
        ]
    return result


def _explore(table: ActionValues, played: Sequence[Any], recurs: bool, step: Step) -> None:
    rng, started = random.Random(str([episode.case for episode in played])), time.monotonic()

    def choose(state: int, legal: Sequence[str]) -> str:
        values = table.of(state, legal, _OPTIMISM)
        if untried := [move for move in legal if move not in values]:
            return rng.choice(untried)
        return rng.choice(legal) if rng.random() < _DETOURS else max(values, key=values.__getitem__)

    for _ in range(_ROUNDS * bool(played)):
        starts = []
        for episode in rng.choices(played, k=_EPISODES_A_ROUND):
            *before, turn = episode.moves[: rng.randrange(len(episode.moves)) + 1]
            other = [rng.choice(turn.legal)] if turn.legal else []
            case = step.draw(rng) if recurs and rng.random() < 0.5 else episode.case
            starts.append((case, [move.move for move in before] + other))
        table.count(zip((case for case, _ in starts), step.replay(starts, choose), strict=True))
        if time.monotonic() - started > _MOST_SECONDS:
            break
