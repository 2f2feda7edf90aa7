"""A table of action values, counted from sampled moves.

Q(state, move) is the mean of reward + γ · the next state's value, over all that followed that move.
Where chance decides, the best of many means is too high, since it is also the luckiest. So Q is
kept twice. The lower bound, to learn from, takes a margin off each move for how seldom it was
tried. The upper bound, to explore by, adds it, and so draws play to lines that are little known.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from guessgym_train.recipe.rules import Move

DISCOUNT = 0.9
# In deviations of one return. Caution fades faster, or it would add up along a line of play, and
# the line that was found first would stay the best.
_CAUTION, _OPTIMISM = 3, 1.5
_MOST_STATES = 100_000
_SWEEPS, _SETTLED = 30, 1e-4
# An entry is a list, as checkpoints hold plain values. It has the count and the sum of rewards for
# each state that followed.
_COUNT, _LOW, _HIGH, _VARIANCE, _SQUARED_REWARDS, _FOLLOWING = range(6)


class ActionValues:
    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory, self._counted, self._fresh = memory, set[int](), dict[int, None]()
        self._states: dict[int, dict[str, list[Any]]] = memory.setdefault("states", {})
        self._noise: float = memory.get("noise", 0.0)  # the usual deviation of one move's returns
        self._values: dict[int, tuple[float, float]] = {}  # of states, until they are backed up

    def __contains__(self, state: int) -> bool:
        return state in self._states

    def lower(self, state: int, legal: Iterable[str]) -> dict[str, float]:
        """Of the moves that were tried."""
        tried, margin = self._states.get(state, {}), _CAUTION * self._noise
        return {m: e[_LOW] - margin / (e[_COUNT] + 1) for m in legal if (e := tried.get(m))}

    def upper(self, state: int, legal: Iterable[str]) -> dict[str, float]:
        tried, margin = self._states.get(state, {}), _OPTIMISM * self._noise
        return {m: e[_HIGH] + margin / e[_COUNT] ** 0.5 for m in legal if (e := tried.get(m))}

    def standard_error(self, state: int, move: str) -> float:
        return self._noise / math.sqrt(self._states[state][move][_COUNT])

    def count(self, episodes: Iterable[tuple[object, Sequence[Move]]]) -> None:
        """Each comes with its case. Replaying a case along the same moves is no new evidence."""
        touched: dict[int, None] = {}
        for case, moves in episodes:
            path = hash(case)
            for state, _, move, reward, following in moves:
                if (path := hash((path, move, reward, following))) not in self._counted:
                    self._counted.add(path)
                    tried = self._states[state] = self._states.pop(state, {})  # now the newest
                    entry = tried.setdefault(move, [0, 0.0, 0.0, 0.0, 0.0, {}])
                    entry[_COUNT] += 1
                    entry[_SQUARED_REWARDS] += reward**2
                    count, rewards = entry[_FOLLOWING].get(following, (0, 0.0))
                    entry[_FOLLOWING][following] = count + 1, rewards + reward
            touched |= dict.fromkeys(move.state for move in reversed(moves))
        self._fresh |= touched
        self._back_up(touched)

    def settle(self) -> None:
        entries = (entry for state in self._fresh for entry in self._states[state].values())
        if variances := [entry[_VARIANCE] for entry in entries if entry[_COUNT] > 1]:
            self._noise = self._memory["noise"] = math.sqrt(fmean(variances))
        for _ in range(_SWEEPS):
            if self._back_up(self._fresh) < _SETTLED:
                break

    def forget_oldest(self) -> None:
        for state in list(islice(self._states, max(len(self._states) - _MOST_STATES, 0))):
            del self._states[state]

    def _discounted_values(self, state: int) -> tuple[float, float]:
        moves = self._states.get(state, ())
        low, high = self.lower(state, moves).values(), self.upper(state, moves).values()
        return DISCOUNT * max(low, default=0), DISCOUNT * max(high, default=0)

    def _back_up(self, states: Iterable[int]) -> float:
        """Returns the largest change of a lower bound."""
        change, values = 0.0, self._values
        for state in states:
            for entry in self._states[state].values():
                low, high, squares = 0.0, 0.0, entry[_SQUARED_REWARDS]
                for following, (count, rewards) in entry[_FOLLOWING].items():
                    if following not in values:
                        values[following] = self._discounted_values(following)
                    least, most = values[following]
                    low += rewards + count * least
                    high += rewards + count * most
                    squares += (2 * rewards + count * least) * least
                mean = low / entry[_COUNT]
                change = max(change, abs(mean - entry[_LOW]))
                entry[_LOW], entry[_HIGH] = mean, high / entry[_COUNT]
                entry[_VARIANCE] = max(squares - mean * low, 0) / max(entry[_COUNT] - 1, 1)
            values.pop(state, None)
        return change
