"""The `credit` rule's table of action values, counted from sampled moves. This is no rule.

Q(state, move) is the mean of reward + γ · the next state's value, over all that followed that move.
Where chance decides, the best of many means is too high, since it is also the luckiest. So Q is
kept twice. The lower bound, to learn from, takes a margin off each move for how seldom it was
tried. The upper bound, to explore by, adds it, and so draws play to lines that are little known.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any, TypedDict

from guessgym_train.recipe.rules import Move

DISCOUNT = 0.9
# The margins, in deviations of one return. Caution fades faster with the count, or it would add up
# along a line of play, and the line that was found first would stay the best.
_CAUTION = 3
_OPTIMISM = 1.5
_MOST_STATES = 100_000
_MOST_SWEEPS = 30
_SETTLED = 1e-4  # Sweeps end once no value changes by more than this.


class _Entry(TypedDict):
    """What is known of one move in one state. It is a plain dict, so a checkpoint can hold it."""

    count: int
    low: float  # Q, if the lower bounds hold from the next state on.
    high: float  # Q, if the upper bounds do.
    variance: float  # Of one return.
    squared_rewards: float
    following: dict[int, tuple[int, float]]  # For each next state: a count and the rewards' sum.


class ActionValues:
    """It lives for one step, and keeps its table in the rule's memory."""

    def __init__(self, memory: dict[str, Any]) -> None:
        self._memory = memory
        # The states stand in the order in which they were last counted.
        self._states: dict[int, dict[str, _Entry]] = memory.setdefault("states", {})
        self._noise: float = memory.get("noise", 0.0)  # The usual deviation of a move's returns.

        self._counted_paths: set[int] = set()
        self._states_of_this_step: dict[int, None] = {}  # An ordered set.
        self._cached_values: dict[int, tuple[float, float]] = {}

    def __contains__(self, state: int) -> bool:
        return state in self._states

    def lower(self, state: int, legal: Iterable[str]) -> dict[str, float]:
        """Return the lower bound of each legal move that has been tried."""
        tried = self._states.get(state, {})
        margin = _CAUTION * self._noise
        return {
            move: tried[move]["low"] - margin / (tried[move]["count"] + 1)
            for move in legal
            if move in tried
        }

    def upper(self, state: int, legal: Iterable[str]) -> dict[str, float]:
        """Return the upper bound of each legal move that has been tried."""
        tried = self._states.get(state, {})
        margin = _OPTIMISM * self._noise
        return {
            move: tried[move]["high"] + margin / tried[move]["count"] ** 0.5
            for move in legal
            if move in tried
        }

    def standard_error(self, state: int, move: str) -> float:
        """Return the standard error of the move's value."""
        return self._noise / math.sqrt(self._states[state][move]["count"])

    def count(self, episodes: Iterable[tuple[Hashable, Sequence[Move]]]) -> None:
        """Add episodes, each with its case. A case replayed along the same moves counts once."""
        touched: dict[int, None] = {}
        for case, moves in episodes:
            path = hash(case)
            for move in moves:
                path = hash((path, move.move, move.reward, move.following))
                if path not in self._counted_paths:
                    self._counted_paths.add(path)
                    self._count_move(move)
            # Backing up from the end carries a reward to the start in one sweep.
            touched |= dict.fromkeys(move.state for move in reversed(moves))
        self._states_of_this_step |= touched
        self._back_up(touched)

    def settle(self) -> None:
        """Estimate the noise anew, and sweep this step's states until their values stand still."""
        variances = [
            entry["variance"]
            for state in self._states_of_this_step
            for entry in self._states[state].values()
            if entry["count"] > 1
        ]
        if variances:
            self._noise = math.sqrt(fmean(variances))
            self._memory["noise"] = self._noise
        for _ in range(_MOST_SWEEPS):
            if self._back_up(self._states_of_this_step) < _SETTLED:
                break

    def forget_oldest(self) -> None:
        """Bound the table's size."""
        excess = max(len(self._states) - _MOST_STATES, 0)
        for state in list(islice(self._states, excess)):
            del self._states[state]

    def _count_move(self, move: Move) -> None:
        tried = self._states.pop(move.state, {})
        self._states[move.state] = tried  # It is now the newest.
        if move.move not in tried:
            tried[move.move] = _Entry(
                count=0, low=0.0, high=0.0, variance=0.0, squared_rewards=0.0, following={}
            )
        entry = tried[move.move]
        entry["count"] += 1
        entry["squared_rewards"] += move.reward**2
        count, rewards = entry["following"].get(move.following, (0, 0.0))
        entry["following"][move.following] = (count + 1, rewards + move.reward)

    def _back_up(self, states: Iterable[int]) -> float:
        """Compute these states' values from those that follow, and return the largest change."""
        largest_change = 0.0
        for state in states:
            for entry in self._states[state].values():
                before = entry["low"]
                self._back_up_move(entry)
                largest_change = max(largest_change, abs(entry["low"] - before))
            self._cached_values.pop(state, None)
        return largest_change

    def _back_up_move(self, entry: _Entry) -> None:
        # These are sums over all returns that followed the move.
        low_sum = 0.0
        high_sum = 0.0
        squares_sum = entry["squared_rewards"]
        for following, (count, rewards) in entry["following"].items():
            low, high = self._discounted_values(following)
            low_sum += rewards + count * low
            high_sum += rewards + count * high
            squares_sum += (2 * rewards + count * low) * low

        entry["low"] = low_sum / entry["count"]
        entry["high"] = high_sum / entry["count"]
        squared_deviations = max(squares_sum - entry["low"] * low_sum, 0)
        entry["variance"] = squared_deviations / max(entry["count"] - 1, 1)

    def _discounted_values(self, state: int) -> tuple[float, float]:
        """Return γ times the lower and the upper value of the state's best move."""
        if state not in self._cached_values:
            moves = self._states.get(state, ())
            low = max(self.lower(state, moves).values(), default=0)
            high = max(self.upper(state, moves).values(), default=0)
            self._cached_values[state] = (DISCOUNT * low, DISCOUNT * high)
        return self._cached_values[state]
