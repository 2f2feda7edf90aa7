"""weight = √(visits · spread) · π(move) w(move) / Σ π w, on each state that the policy has met.

That is the gradient of log Σ π w, where w = exp((Q − max Q) / spread / τ), spread = max Q − min Q.
So the policy may pick whichever good move it finds easiest. Q(state, move) is the mean of
reward + γ · the next state's best Q, over all that ever followed that move. Most of that comes from
cheap episodes, which replay part of the policy's and go on without it.

This is policy iteration on sampled rewards more than it is GRPO. It assumes that the env lists its
legal replies, that what the policy is shown is the whole state, and that later play will be good.
"""

import math
import random
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

from scipy.special import softmax

from guessgym_train.engine.base import Sample
from guessgym_train.recipe.rules import Group, Move, Step

RANDOM_MOVES = 0.05  # of the policy's own, so that it meets the states beside its habits
_DISCOUNT, _TEMPERATURE = 0.9, 0.05
_ROUNDS, _EPISODES_A_ROUND, _MOST_SECONDS = 8, 80, 2  # of cheap episodes; a slow env gets fewer
_DETOURS = 0.15  # of their moves, where all have been tried
_MOST_STATES = 100_000
_SWEEPS, _SETTLED, _NEGLIGIBLE = 30, 1e-4, 0.01


class Table:
    """For each state and move: how often it was made, its rewards' sum, what followed, and Q."""

    def __init__(self, stored: dict[int, dict[str, list[Any]]]) -> None:
        self._states, self._counted, self._fresh = stored, set[int](), dict[int, None]()

    def __contains__(self, state: int) -> bool:
        return state in self._states

    def values(self, state: int, legal: Iterable[str]) -> dict[str, float]:
        tried = self._states.get(state, {})
        return {move: tried[move][3] for move in legal if move in tried}

    def count(self, episodes: Iterable[tuple[object, Sequence[Move]]]) -> None:
        """Each comes with its case. Replaying a case along the same moves is no new evidence."""
        touched: dict[int, None] = {}
        for case, moves in episodes:
            path = hash(case)
            for state, _, move, reward, following in moves:
                if (path := hash((path, move, reward, following))) not in self._counted:
                    self._counted.add(path)
                    tried = self._states[state] = self._states.pop(state, {})  # now the newest
                    entry = tried.setdefault(move, [0, 0.0, {}, 0.0])
                    entry[:2] = entry[0] + 1, entry[1] + reward
                    entry[2][following] = entry[2].get(following, 0) + 1
            touched |= dict.fromkeys(move.state for move in reversed(moves))
        self._fresh |= touched
        self._back_up(touched)

    def settle(self) -> None:
        for _ in range(_SWEEPS):
            if self._back_up(self._fresh) < _SETTLED:
                break

    def forget_oldest(self) -> None:
        for state in list(islice(self._states, max(len(self._states) - _MOST_STATES, 0))):
            del self._states[state]

    def _back_up(self, states: Iterable[int]) -> float:
        """Returns the largest change of a Q."""
        change, best = 0.0, dict[int, float]()

        def value(state: int) -> float:
            if state not in best:
                best[state] = max([e[3] for e in self._states.get(state, {}).values()], default=0)
            return best[state]

        for state in states:
            for entry in self._states[state].values():
                later = sum([count * value(following) for following, count in entry[2].items()])
                before, entry[3] = entry[3], (entry[1] + _DISCOUNT * later) / entry[0]
                change = max(change, abs(entry[3] - before))
            best.pop(state, None)
        return change


def samples(groups: Sequence[Group], step: Step) -> list[list[Sample]]:
    played, table = [e for group in groups for e in group], Table(step.memory)
    # Where a game's states come again, other seeds tell of them too, and at no cost to the model.
    recurs = all(group[0].moves[0].state in table for group in groups if group[0].moves)
    table.count((episode.case, episode.moves) for episode in played)
    _explore(table, [episode for episode in played if episode.moves], recurs, step)
    table.settle()
    visits = Counter(move.state for episode in played for move in episode.moves)
    lessons = []  # each with its row, prompt, weight and good moves
    for row, episode in enumerate(played):
        for (prompt, _), (state, legal, *_) in zip(episode.turns, episode.moves, strict=False):
            values, count = table.values(state, legal), visits.pop(state, 0)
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


def _explore(table: Table, played: Sequence[Any], recurs: bool, step: Step) -> None:
    rng, started = random.Random(str([episode.case for episode in played])), time.monotonic()

    def choose(state: int, legal: Sequence[str]) -> str:
        values = table.values(state, legal)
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
