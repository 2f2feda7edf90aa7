"""How likely a guess is right: its probability among the labels, corrected in two ways.

Platt scaling fits that to how often held-back rows were right. And since it says
nothing of texts that fit no label, it is lowered for a text less like train than nearly all of
those rows were.
"""

import base64
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit, logit

Array = NDArray[np.float64]

_GRAM = 5  # characters
_BITS = 2**21
_UNUSUAL = 0.03  # the share of held-back rows that count as unlike train
_HALVING = 0.05  # confidence halves for each such step by which a text is less familiar


@dataclass(frozen=True)
class Calibration:
    rows: int
    slope: float
    offset: float
    least_familiar: float
    grams: str  # a bit for each hashed run of characters in train, compressed

    @classmethod
    def fit(
        cls, probabilities: Array, right: Sequence[bool], texts: Sequence[str], train: Iterable[str]
    ) -> "Calibration":
        """`probabilities` are those of the guesses for held-back `texts`."""
        hits, odds = sum(right), _odds(probabilities)
        # Platt's targets: a few rows, all right, do not prove certainty.
        targets = np.where(right, (hits + 1) / (hits + 2), 1 / (len(right) - hits + 2))

        def loss(line: Array) -> Any:
            scores = line[0] * odds + line[1]
            pull = 0.5 * ((line[0] - 1) ** 2 + line[1] ** 2)
            return (np.logaddexp(0, scores) - targets * scores).sum() + pull

        slope, offset = minimize(loss, [1.0, 0.0], bounds=[(0.05, None), (None, None)]).x.tolist()
        seen = np.zeros(_BITS, dtype=bool)
        for text in train:
            seen[_grams(text)] = True
        usual = float(np.quantile([seen[_grams(text)].mean() for text in texts], _UNUSUAL))
        packed = base64.b64encode(zlib.compress(np.packbits(seen).tobytes())).decode()
        return cls(len(right), slope, offset, usual, packed)

    def confidence(self, probabilities: Array, texts: Sequence[str]) -> Array:
        familiar = np.array([self._seen[_grams(text)].mean() for text in texts])
        shortfall = np.maximum(self.least_familiar - familiar, 0)
        scaled: Array = expit(self.slope * _odds(probabilities) + self.offset)
        return scaled * 0.5 ** (shortfall / _HALVING)

    @cached_property
    def _seen(self) -> NDArray[np.uint8]:
        return np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(self.grams)), np.uint8))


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


def _odds(probabilities: Array) -> Array:
    odds: Array = logit(np.clip(probabilities, 1e-6, 1 - 1e-6))
    return odds


def _grams(text: str) -> list[int]:
    padded = f" {' '.join(text.casefold().split())} "
    runs = (padded[start : start + _GRAM] for start in range(max(len(padded) - _GRAM + 1, 1)))
    return [zlib.crc32(run.encode(errors="replace")) % _BITS for run in runs]
