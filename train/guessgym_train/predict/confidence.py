"""How likely a guess is right: its probability among the labels, scaled by Platt's method."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

Array = NDArray[np.float64]

_LEAST_SLOPE = 0.05  # A likelier guess always gets the higher confidence.
_THRESHOLDS = (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)


@dataclass(frozen=True)
class Platt:
    """A line that corrects the log-odds of a probability."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, probabilities: Array, right: Sequence[bool], in_scope: Array) -> "Platt":
        """Fit held-back rows, whose confidence is their scaled probability times `in_scope`."""
        hits = sum(right)
        misses = len(right) - hits
        # These are Platt's targets: a few rows, all right, do not prove certainty.
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))

        def loss(line: Array) -> float:
            slope, offset = line
            confidence = cls(slope, offset).scaled(probabilities) * in_scope
            confidence = np.clip(confidence, 1e-9, 1 - 1e-9)
            log_likelihoods = targets * np.log(confidence) + (1 - targets) * np.log1p(-confidence)
            pull_to_no_change = 0.5 * ((slope - 1) ** 2 + offset**2)
            return float(pull_to_no_change - log_likelihoods.sum())

        best = minimize(loss, [1.0, 0.0], bounds=[(_LEAST_SLOPE, None), (None, None)])
        return cls(*best.x.tolist())

    def scaled(self, probabilities: Array) -> Array:
        """Return the corrected probabilities."""
        log_odds = logit(np.clip(probabilities, 1e-6, 1 - 1e-6))
        scaled: Array = expit(self.slope * log_odds + self.offset)
        return scaled


def calibration_error(confidence: Array, right: Sequence[bool], bins: int = 10) -> float:
    """Return the expected calibration error, over bins of equal width."""
    bin_of_each = np.minimum((confidence * bins).astype(int), bins - 1)
    excess_by_bin = np.bincount(bin_of_each, weights=confidence - np.asarray(right, dtype=float))
    return float(np.abs(excess_by_bin).sum() / len(right))


def coverage(confidence: Array, right: Sequence[bool]) -> list[dict[str, float]]:
    """Return, for each least confidence, the share that is answered and its accuracy."""
    points = []
    for threshold in _THRESHOLDS:
        is_answered = confidence >= threshold
        if is_answered.any():
            answered = float(is_answered.mean())
            accuracy = float(np.asarray(right)[is_answered].mean())
            points.append({"min_confidence": threshold, "answered": answered, "accuracy": accuracy})
    return points
