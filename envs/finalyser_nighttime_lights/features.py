"""Measure what the prompt says about a night-light image."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np

from guessgym.data.images import IMAGE_ERRORS, open_image
from guessgym.errors import first_few, warn

_LIT_ABOVE = 10  # of 255; darker pixels are mostly JPEG noise


class Features(NamedTuple):
    """The size of an image, and statistics of its pixels' brightness, from 0 to 255."""

    width: int
    height: int
    total_light: int
    mean_light: float
    lit_share: float
    spread: float  # the standard deviation

    def describe(self) -> str:
        """Return the features as lines of the prompt."""
        return (
            f"Size: {self.width} x {self.height}\nTotal light: {self.total_light}\n"
            f"Mean light: {self.mean_light:.3g}\nLit share: {self.lit_share:.1%}\n"
            f"Spread: {self.spread:.3g}"
        )


class _UnreadableImage(Exception):
    """An image's own error, which must not be taken for one of the cache."""


def measure(path: Path) -> Features:
    """Compute an image's features from its histogram."""
    with open_image(path) as image:
        image.draft("L", None)  # a JPEG then decodes to one byte a pixel
        grey = image if image.mode == "L" else image.convert("L")
        counts = np.array(grey.histogram())
        width, height = image.size
    shades = np.arange(256)
    pixels = width * height
    total = int(counts @ shades)
    mean = total / pixels
    lit_share = int(counts[_LIT_ABOVE + 1 :].sum()) / pixels
    spread = float(np.sqrt(counts @ (shades - mean) ** 2 / pixels))
    return Features(width, height, total, mean, lit_share, spread)


def measure_all(paths: Sequence[Path]) -> dict[Path, Features]:
    """Return the features of each readable image. They are cached until its file changes."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = user_cache / "guessgym" / "night-lights"
    try:
        memory = joblib.Memory(folder, verbose=0)
        return _measure_readable(paths, memory.cache(_measure_version))
    except OSError as error:
        warn(f"Image features are not cached: {folder} is unusable ({error}).")
        return _measure_readable(paths, _measure_version)


def _measure_readable(
    paths: Sequence[Path], measure_version: Callable[[str, int, int], Features]
) -> dict[Path, Features]:
    features = {}
    unreadable = []
    for path in paths:
        status = path.stat()
        try:
            features[path] = measure_version(
                str(path.resolve()), status.st_size, status.st_mtime_ns
            )
        except _UnreadableImage as error:
            unreadable.append(f"{path.name} ({error})")
    if unreadable:
        warn(f"Skipped {len(unreadable)} unreadable images: {first_few(unreadable, 3)}.")
    return features


def _measure_version(path: str, size: int, changed_ns: int) -> Features:
    """Measure an image. Its size and time of change serve only as part of the cache's key.

    joblib empties the cache when this function's text changes, so edit it along with `measure`.
    """
    try:
        return measure(Path(path))
    except IMAGE_ERRORS as error:
        raise _UnreadableImage(error) from None
