"""Several rewards as one: their weighted sum, and the metrics that go with it."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from guessgym.errors import InputError
from guessgym.metrics import GRADED
from guessgym.rewards.functions import MAX_REWARD
from guessgym.rewards.reward import Attempt, Batch, Reward

_JOBS_OWN_METRICS = (
    *("reward", "success", GRADED, "format_reward", "turns", "tool_calls", "tool_errors"),
    *("unscored", "cut_off", "truncated", "distinct_answers"),
)


class Verdict(NamedTuple):
    """How one attempt did."""

    reward: float | None  # None if the attempt is left out
    metrics: dict[str, float]
    extra: dict[str, str]  # from `log_extra`


class Rewards:
    """A job's rewards. Each is also a metric, and the first decides success."""

    def __init__(self, parts: Sequence[Reward], weights: Sequence[float]) -> None:
        if not all(abs(weight) <= MAX_REWARD for weight in weights):
            raise InputError(f"--reward_weights must be numbers of at most {MAX_REWARD:g}.")
        self.parts = parts
        self._weights = weights
        self._metric_names: list[str] = []
        for part in parts:
            name = part.name
            while name in _JOBS_OWN_METRICS or name in self._metric_names:
                name = f"rewards/{name}"
            self._metric_names.append(name)

    @property
    def lets_tools_run(self) -> bool:
        """Return whether an episode may go on after its first reply."""
        return all(part.runs_tools for part in self.parts)

    def needed_columns(self) -> dict[str, str]:
        """Return the columns that the rows must have, each with a reward that reads it."""
        return {column: part.name for part in self.parts for column in part.needed_columns}

    def judge(self, attempts: Sequence[Attempt], trainer_state: object) -> list[Verdict]:
        """Score a batch of attempts."""
        batch = Batch(attempts, trainer_state)
        # All begin before any is waited for, so that async ones wait side by side.
        waiting = [part.begin(batch) for part in self.parts]
        values_by_part = [wait() for wait in waiting]
        logged = self._logged_means(batch)
        verdicts = []
        for row, values in enumerate(zip(*values_by_part, strict=True)):
            reward = self._total(values, attempts[row])
            extra = {name: str(each[row]) for name, each in batch.extra.items() if row < len(each)}
            verdicts.append(Verdict(reward, self._metrics(values) | logged, extra))
        return verdicts

    def close(self) -> None:
        """Release what the rewards hold."""
        for part in self.parts:
            part.close()

    def _total(self, values: Sequence[float | None], attempt: Attempt) -> float | None:
        """Return the weighted sum of the values, or None if the attempt is to be left out."""
        terms = []
        for part, weight, value in zip(self.parts, self._weights, values, strict=True):
            if value is not None:
                terms.append(weight * value)
            elif part.is_required:
                return None
        if not terms:
            return None
        total = math.fsum(terms)
        if abs(total) > MAX_REWARD:
            raise InputError(
                f"{attempt.example.where}: the weighted rewards add up to {total:g}, "
                f"which is not between -{MAX_REWARD:g} and {MAX_REWARD:g}."
            )
        return total

    def _metrics(self, values: Sequence[float | None]) -> dict[str, float]:
        first = values[0] or 0.0
        metrics = {"success": float(first >= 1)}
        if self.parts[0].is_graded and first not in (0, 1):
            metrics[GRADED] = 1.0  # an evaluation then headlines the mean reward
        for name, value in zip(self._metric_names, values, strict=True):
            if value is not None:
                metrics[name] = value
        return metrics

    def _logged_means(self, batch: Batch) -> dict[str, float]:
        """Return the mean of what was given to `log_metric`, under names that are free."""
        means = {}
        for name, values in batch.metrics.items():
            is_taken = name in _JOBS_OWN_METRICS or name in self._metric_names
            means[f"logged/{name}" if is_taken else name] = fmean(values)
        return means
