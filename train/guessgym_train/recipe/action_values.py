"""A table of action values, counted from sampled moves.

Q(state, move) is the mean of reward + γ · the next state's value, over all that followed that move.
Where chance decides, the best of many means is too high, since it is also the luckiest. So a
state's value is that of its best move, less a margin for how seldom it was tried.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from guessgym_train.recipe.rules import Move

DISCOUNT = 0.9
_CAUTION = 1.5  # standard errors
_MOST_STATES = 100_000
_SWEEPS, _SETTLED = 30, 1e-4
# An entry is a list, as checkpoints hold plain values. It has the count and the sum of rewards for
# each state that followed.
_COUNT, _Q, _VARIANCE, _SQUARED_REWARDS, _FOLLOWING = range(5)


class ActionValues:
    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory, self._counted, self._fresh = memory, set[int](), dict[int, None]()
        self._states: dict[int, dict[str, list[Any]]] = memory.setdefault("states", {})
        self._noise: float = memory.get("noise", 0.0)  # the usual deviation of one move's returns

    def __contains__(self, state: int) -> bool:
        return state in self._states

    def of(self, state: int, legal: Iterable[str], errors: float = -_CAUTION) -> dict[str, float]:
        """Q of the moves that were tried, plus so many standard errors."""
        tried, margin = self._states.get(state, {}), errors * self._noise
        return {m: e[_Q] + margin / math.sqrt(e[_COUNT]) for m in legal if (e := tried.get(m))}

    def count(self, episodes: Iterable[tuple[object, Sequence[Move]]]) -> None:
        """Each comes with its case. Replaying a case along the same moves is no new evidence."""
        touched: dict[int, None] = {}
        for case, moves in episodes:
            path = hash(case)
            for state, _, move, reward, following in moves:
                if (path := hash((path, move, reward, following))) not in self._counted:
                    self._counted.add(path)
                    tried = self._states[state] = self._states.pop(state, {})  # now the newest
                    entry = tried.setdefault(move, [0, 0.0, 0.0, 0.0, {}])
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

    def _back_up(self, states: Iterable[int]) -> float:
        """Returns the largest change of a Q."""
        change, values = 0.0, dict[int, float]()
        for state in states:
            for entry in self._states[state].values():
                total, squares = 0.0, entry[_SQUARED_REWARDS]
                for following, (count, rewards) in entry[_FOLLOWING].items():
                    if following not in values:
                        known = self.of(following, self._states.get(following, ()))
                        values[following] = max(known.values(), default=0)
                    later = DISCOUNT * values[following]
                    total += rewards + count * later
                    squares += (2 * rewards + count * later) * later
                mean = total / entry[_COUNT]
                change, entry[_Q] = max(change, abs(mean - entry[_Q])), mean
                entry[_VARIANCE] = max(squares - mean * total, 0) / max(entry[_COUNT] - 1, 1)
            values.pop(state, None)
        return change
