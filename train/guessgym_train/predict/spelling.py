"""The test of scope that run folders and exports of earlier formats hold, in place of `Scope`."""

import base64
import zlib
from collections.abc import Sequence

import numpy as np

from guessgym_train.predict.confidence import Array

_GRAM = 5  # characters
_BITS = 2**21
_HALVING = 0.05  # confidence halves for each such step by which a text is less familiar


class SpellingTest:
    def __init__(self, grams: str, least_familiar: float) -> None:
        """`grams` has a bit for each hashed run of characters in train, compressed."""
        self._seen = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(grams)), "u1"))
        self._least_familiar = least_familiar

    def factors(self, texts: Sequence[str]) -> Array:
        familiar = np.array([self._seen[_grams(text)].mean() for text in texts])
        factors: Array = 0.5 ** (np.maximum(self._least_familiar - familiar, 0) / _HALVING)
        return factors


def _grams(text: str) -> list[int]:
    padded = f" {' '.join(text.casefold().split())} "
    runs = (padded[start : start + _GRAM] for start in range(max(len(padded) - _GRAM + 1, 1)))
    return [zlib.crc32(run.encode(errors="replace")) % _BITS for run in runs]
