"""Means with 95% intervals, which allow for the values of one cluster being alike.

A cluster is one row of the data. Its repeats and variants are not independent samples.
"""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray
from scipy import special

_QUANTILE = 0.975
_Z_SQUARED = float(special.ndtri(_QUANTILE)) ** 2
_RESOLUTION = 1e-3  # Scores are shown to three places, and values closer than that agree.
_NO_VARIANCE = 1e-18
# Five rows all move the same way by luck once in 16 times, which is more often than 5%.
_FEWEST_CHANGED_CLUSTERS = 6

_Values = NDArray[np.float64]
_Bounds = tuple[float, float]


class Estimate(TypedDict):
    """A mean and its 95% interval. The bounds are None where a single row cannot give any."""

    mean: float
    low: float | None
    high: float | None


def estimate(values: Sequence[float], clusters: Sequence[str], proportion: bool) -> Estimate:
    """Return the mean with Wilson's interval for a proportion, and else with a t interval.

    Both rest on the cluster-robust standard error, and keep a width when all values agree.
    """
    data = np.asarray(values, dtype=float)
    mean = _mean(data)
    if proportion:
        return _around(mean, _wilson_interval(data, clusters))
    if len(set(clusters)) < 2:
        return {"mean": mean, "low": None, "high": None}
    return _around(mean, _t_interval(data, clusters, _observed_range(values)))


def paired_estimate(
    first: Sequence[float], second: Sequence[float], clusters: Sequence[str]
) -> Estimate:
    """Return the mean of second minus first, with an interval that holds on few rows too.

    A plain t interval is too narrow where few rows change. So, as in Bonett and Price's interval
    for paired proportions, one more row is counted as a gain and one as a loss. Each is as large
    as the largest change that was seen.
    """
    differences = np.asarray(second, dtype=float) - np.asarray(first, dtype=float)
    mean = _mean(differences)
    if len(set(clusters)) < 2:
        return {"mean": mean, "low": None, "high": None}

    lowest, highest = _observed_range([*first, *second])
    limits = (lowest - highest, highest - lowest)
    largest = float(np.abs(differences).max())
    if largest < _RESOLUTION:
        low, high = _t_interval(differences, clusters, limits)
    else:
        padded = np.append(differences, [largest, -largest])
        low, high = _t_interval(padded, [*clusters, "(added gain)", "(added loss)"], limits)

    changed_clusters = np.count_nonzero(_cluster_sums(differences, clusters))
    if changed_clusters < _FEWEST_CHANGED_CLUSTERS:
        low = min(low, 0.0)
        high = max(high, 0.0)
    return _around(mean, (low, high))


def _wilson_interval(data: _Values, clusters: Sequence[str]) -> _Bounds:
    """Return Wilson's interval, for the sample size that the standard error implies."""
    mean = _mean(data)
    variance = _variance_of_mean(data, clusters)
    if variance > _NO_VARIANCE:
        size = min(mean * (1 - mean) / variance, len(data))
    else:
        size = len(set(clusters))
    spread = _Z_SQUARED / size
    centre = (mean + spread / 2) / (1 + spread)
    half_width = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4) / (1 + spread)
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def _t_interval(data: _Values, clusters: Sequence[str], limits: _Bounds) -> _Bounds:
    """Return the t interval of the mean, cut to `limits`."""
    lowest, highest = limits
    mean = _mean(data)
    count = len(set(clusters))
    variance = _variance_of_mean(data, clusters)
    if variance > _NO_VARIANCE and np.ptp(data) >= _RESOLUTION:
        half_width = float(special.stdtrit(count - 1, _QUANTILE)) * math.sqrt(variance)
        return max(mean - half_width, lowest), min(mean + half_width, highest)

    # All rows agree. By Wilson's bound this share of unseen rows may differ, and lie at a limit.
    unseen = 1 / (1 + count / _Z_SQUARED)
    return mean - unseen * (mean - lowest), mean + unseen * (highest - mean)


def _variance_of_mean(data: _Values, clusters: Sequence[str]) -> float:
    """Return the square of the cluster-robust standard error."""
    residuals = _cluster_sums(data - _mean(data), clusters)
    count = len(residuals)
    correction = count / max(count - 1, 1)
    return correction * float(residuals @ residuals) / len(data) ** 2


def _cluster_sums(data: _Values, clusters: Sequence[str]) -> _Values:
    _, cluster_numbers = np.unique(clusters, return_inverse=True)
    return np.bincount(cluster_numbers, weights=data).astype(float)


def _observed_range(values: Sequence[float]) -> _Bounds:
    """Return what a metric is taken to span: its values and 0, and 1 too if it never varies."""
    low = float(min(values))
    high = float(max(values))
    if high - low < _RESOLUTION:
        high = max(high, 1.0)
    return min(low, 0.0), max(high, 0.0)


def _mean(data: _Values) -> float:
    # Rounding may carry a mean outside of its values.
    return float(np.clip(data.mean(), data.min(), data.max()))


def _around(mean: float, bounds: _Bounds) -> Estimate:
    """Return the estimate, with its bounds widened to hold the mean if they do not."""
    low, high = bounds
    return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}
