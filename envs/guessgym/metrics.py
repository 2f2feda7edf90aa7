"""An episode's metrics, and which of them is a score's headline.

Training always needs to know which episodes went well, so each has a success metric. Where a
reward is graded and nothing says what success is, that metric is only a guess. The episode is then
marked as `graded`, and scores show the mean reward in place of the guess.
"""

import math
from collections.abc import Mapping

GRADED = "graded"


def numbers(metrics: object) -> dict[str, float]:
    """Return those of an env's metrics that are finite numbers."""
    if not isinstance(metrics, Mapping):
        return {}
    found = {}
    for name, value in metrics.items():
        is_number = hasattr(value, "__float__") and not isinstance(value, str)
        is_scalar = getattr(value, "ndim", 0) == 0
        if is_number and is_scalar and name != "reward" and math.isfinite(value):
            found[str(name)] = float(value)
    return found


def success_by_reward(reward: float) -> dict[str, float]:
    """Return the metrics of success for an env that reports only a reward."""
    metrics = {"success": float(reward > 0)}
    is_loss_draw_or_win = reward in (-1, 0, 1)
    if not is_loss_draw_or_win:
        metrics[GRADED] = 1.0
    return metrics
