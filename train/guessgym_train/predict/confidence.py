"""How likely a guess is right: its probability among the labels, scaled by Platt's method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Platt:
    slope: float
    offset: float

    @classmethod
    def fit(cls, probabilities: Array, right: Sequence[bool], factors: Array) -> "Platt":
        """On held-back rows, whose confidence is the scaled probability times its factor."""
        hits = sum(right)
        # Platt's targets: a few rows, all right, do not prove certainty.
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))

        def loss(line: Array) -> Any:
            sure = np.clip(cls(*line).scaled(probabilities) * factors, 1e-9, 1 - 1e-9)
            pull = 0.5 * ((line[0] - 1) ** 2 + line[1] ** 2)
            return pull - (targets * np.log(sure) + (1 - targets) * np.log1p(-sure)).sum()

        return cls(*minimize(loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x.tolist())

    def scaled(self, probabilities: Array) -> Array:
        odds = logit(np.clip(probabilities, 1e-6, 1 - 1e-6))
        scaled: Array = expit(self.slope * odds + self.offset)
        return scaled


def calibration_error(confidence: Array, right: Sequence[bool], bins: int = 10) -> float:
    """The expected calibration error, over bins of equal width."""
    places = np.minimum((confidence * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(places, confidence - np.asarray(right))).sum() / len(right))


def coverage(confidence: Array, right: Sequence[bool]) -> list[dict[str, float]]:
    """For each least confidence, the share that is answered and how much of that is right."""
    points = []
    for least in (0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99):
        if (answered := confidence >= least).any():
            accuracy = float(np.asarray(right)[answered].mean())
            point = {"answered": float(answered.mean()), "accuracy": accuracy}
            points.append({"min_confidence": least, **point})
    return points
