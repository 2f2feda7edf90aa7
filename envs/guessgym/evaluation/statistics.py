"""Means with 95% intervals that allow for rollouts of one row being alike."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, TypedDict

import numpy as np
from scipy import special

from guessgym.data.splits import grouped
from guessgym.rollouts import Rollout

_CONFUSIONS_KEPT = 10
_RESOLUTION = 1e-3  # scores are shown to three places, and values closer than that agree


class Estimate(TypedDict):
    mean: float
    low: float | None  # None where one row cannot bound it
    high: float | None


def observed_range(values: Sequence[float]) -> tuple[float, float]:
    """What a metric is taken to span: its values and 0, and 1 too if it never varies."""
    low, high = float(min(values)), float(max(values))
    return min(low, 0.0), max(high, 0.0 if high - low >= _RESOLUTION else 1.0)


def estimate(
    values: Sequence[float],
    clusters: Sequence[str],
    proportion: bool,
    limits: tuple[float, float] | None = None,
) -> Estimate:
    """A t interval on the cluster-robust standard error, or Wilson's for a proportion.

    Wilson's interval takes the sample size that this standard error implies. The t interval is cut
    to `limits`, by default the observed range. Both keep a width when all rows agree.
    """
    data = np.asarray(values, dtype=float)
    mean = float(np.clip(data.mean(), data.min(), data.max()))  # rounding may carry it outside
    members = np.unique(clusters, return_inverse=True)[1]
    residuals = np.bincount(members, weights=data - mean)
    count = len(residuals)
    variance = count / max(count - 1, 1) * float(residuals @ residuals) / len(data) ** 2
    if proportion:
        size = min(mean * (1 - mean) / variance, len(data)) if variance > 1e-18 else count
        spread = float(special.ndtri(0.975)) ** 2 / size
        centre = (mean + spread / 2) / (1 + spread)
        half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4) / (1 + spread)
        low, high = max(centre - half, 0.0), min(centre + half, 1.0)
        return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}
    if count < 2:
        return {"mean": mean, "low": None, "high": None}
    lowest, highest = limits or observed_range(values)
    if variance > 1e-18 and np.ptp(data) >= _RESOLUTION:
        half = float(special.stdtrit(count - 1, 0.975)) * math.sqrt(variance)
        low, high = max(mean - half, lowest), min(mean + half, highest)
    else:
        # Wilson's bound on the share of rows that differ, though none did; they may be at a limit.
        unseen = 1 / (1 + count / float(special.ndtri(0.975)) ** 2)
        low, high = mean - unseen * (mean - lowest), mean + unseen * (highest - mean)
    return {"mean": mean, "low": min(low, mean), "high": max(high, mean)}


def metric_names(rollouts: Sequence[Rollout]) -> list[str]:
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.metrics)
    return ["reward", *names] if rollouts else []


def means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Each over the rollouts that have it."""
    return {
        name: fmean(rollout.value(name) for rollout in rollouts if rollout.has(name))
        for name in metric_names(rollouts)
    }


def by_level(rollouts: Sequence[Rollout]) -> dict[str, list[Rollout]]:
    levels = grouped(rollouts, lambda rollout: rollout.level)
    if all(group[0].level.isdecimal() for group in levels):
        levels.sort(key=lambda group: int(group[0].level))
    return {group[0].level: group for group in levels}


def curve_point(split: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
    point = {f"{split}/{name}": value for name, value in means(rollouts).items()}
    for level, group in by_level(rollouts).items():
        if level != "all":
            point |= {f"{split}_by_level/{n}/{level}": v for n, v in means(group).items()}
    point[f"{split}/distinct_answers"] = len({rollout.guess for rollout in rollouts} - {""})
    return point


def estimates(rollouts: Sequence[Rollout]) -> dict[str, Estimate]:
    result = {}
    for name in metric_names(rollouts):
        having = [rollout for rollout in rollouts if rollout.has(name)]
        values, clusters = [r.value(name) for r in having], [r.cluster for r in having]
        proportion = name != "reward" and set(values) <= {0, 1}
        result[name] = estimate(values, clusters, proportion)
    return result


def pass_at_k(rollouts: Sequence[Rollout], success_metric: str) -> dict[str, Estimate]:
    """The unbiased chance that one of k replies is fully right, over examples that have k."""
    examples = grouped(rollouts, lambda rollout: rollout.id)
    repeats = max(map(len, examples), default=1)
    if repeats == 1:
        return {}
    result = {}
    for k in sorted({repeats, *(2**power for power in range(repeats.bit_length()))}):
        usable = [group for group in examples if len(group) >= k]
        wrong = [sum(r.metrics[success_metric] < 1 for r in group) for group in usable]
        chances = [
            1 - math.comb(misses, k) / math.comb(len(group), k)
            for misses, group in zip(wrong, usable, strict=True)
        ]
        result[str(k)] = estimate(chances, [group[0].cluster for group in usable], True)
    return result


def confusions(rollouts: Sequence[Rollout], success_metric: str) -> Counter[tuple[str, str]]:
    wrong = (r for r in rollouts if r.answer and r.metrics[success_metric] == 0)
    return Counter((rollout.answer, rollout.guess) for rollout in wrong)


def by_label(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Precision, recall and F1 of each label that is an answer, and their mean F1."""
    asked, guessed = Counter(r.answer for r in rollouts), Counter(r.guess for r in rollouts)
    right = Counter(r.answer for r in rollouts if r.answer == r.guess)
    labels = {
        label: {
            "precision": right[label] / max(guessed[label], 1),
            "recall": right[label] / count,
            "f1": 2 * right[label] / (guessed[label] + count),
            "support": count,
        }
        for label, count in sorted(asked.items())
    }
    macro = fmean(scores["f1"] for scores in labels.values()) if labels else None
    return {"macro_f1": macro, "labels": labels}


def summarize(rollouts: Sequence[Rollout], success_metric: str) -> dict[str, Any]:
    return {
        "rollouts": len(rollouts),
        "metrics": estimates(rollouts),
        "levels": {level: estimates(group) for level, group in by_level(rollouts).items()},
        "pass_at_k": pass_at_k(rollouts, success_metric),
        "confusions": [
            {"answer": answer, "guess": guess, "count": count}
            for (answer, guess), count in confusions(rollouts, success_metric).most_common(
                _CONFUSIONS_KEPT
            )
        ],
    }


def written(value: Estimate) -> str:
    bounds = "" if value["low"] is None else f" [{value['low']:z.3f}, {value['high']:z.3f}]"
    return f"{value['mean']:z.3f}{bounds}"
