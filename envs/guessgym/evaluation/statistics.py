"""What a set of rollouts scores: overall, by level, by label and with several tries."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TypedDict

from guessgym.data.splits import grouped
from guessgym.evaluation.intervals import Estimate as Estimate
from guessgym.evaluation.intervals import estimate as estimate
from guessgym.rollouts import Rollout

_CONFUSIONS_KEPT = 10


class Confusion(TypedDict):
    """A wrong guess, and how often it was given for an answer."""

    answer: str
    guess: str
    count: int


class LabelScores(TypedDict):
    """How well one label is told from the others."""

    precision: float
    recall: float
    f1: float
    support: int  # So many rollouts have the label as their answer.


class LabelReport(TypedDict):
    """The scores of each label, and the mean of their F1."""

    macro_f1: float | None
    labels: dict[str, LabelScores]


class Summary(TypedDict):
    """The part of a report that is computed from the rollouts alone."""

    rollouts: int
    metrics: dict[str, Estimate]
    levels: dict[str, dict[str, Estimate]]
    pass_at_k: dict[str, Estimate]
    confusions: list[Confusion]


def metric_names(rollouts: Sequence[Rollout]) -> list[str]:
    """Return "reward", and then the name of each metric that any rollout has."""
    if not rollouts:
        return []
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.metrics)
    return ["reward", *names]


def means(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the mean of each metric, over the rollouts that have it."""
    return {
        name: fmean(rollout.value(name) for rollout in rollouts if rollout.has(name))
        for name in metric_names(rollouts)
    }


def estimates(rollouts: Sequence[Rollout]) -> dict[str, Estimate]:
    """Return the mean of each metric with its interval, over the rollouts that have it."""
    result = {}
    for name in metric_names(rollouts):
        having = [rollout for rollout in rollouts if rollout.has(name)]
        values = [rollout.value(name) for rollout in having]
        clusters = [rollout.cluster for rollout in having]
        is_proportion = name != "reward" and set(values) <= {0, 1}
        result[name] = estimate(values, clusters, is_proportion)
    return result


def by_level(rollouts: Sequence[Rollout]) -> dict[str, list[Rollout]]:
    """Return the rollouts of each level. Levels that are numbers come in their order."""
    groups = grouped(rollouts, lambda rollout: rollout.level)
    if all(group[0].level.isdecimal() for group in groups):
        groups.sort(key=lambda group: int(group[0].level))
    return {group[0].level: group for group in groups}


def curve_point(split: str, rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the values that a run logs for `split` at one step, by the names of their curves."""
    point = {f"{split}/{name}": mean for name, mean in means(rollouts).items()}
    for level, group in by_level(rollouts).items():
        if level != "all":
            for name, mean in means(group).items():
                point[f"{split}_by_level/{name}/{level}"] = mean
    guesses = {rollout.guess for rollout in rollouts if rollout.guess}
    point[f"{split}/distinct_answers"] = len(guesses)
    return point


def pass_at_k(rollouts: Sequence[Rollout], success_metric: str) -> dict[str, Estimate]:
    """Return the unbiased chance that one of k replies is fully right, for several k.

    Each k is estimated from the examples that have so many replies. Nothing is returned where the
    headline is a graded reward, since no reply is then known to be right.
    """
    examples = grouped(rollouts, lambda rollout: rollout.id)
    repeats = max(map(len, examples), default=1)
    if repeats == 1 or success_metric == "reward":
        return {}
    powers_of_two = [2**power for power in range(repeats.bit_length())]
    result = {}
    for k in sorted({*powers_of_two, repeats}):
        usable = [group for group in examples if len(group) >= k]
        chances = [_chance_to_pass(group, k, success_metric) for group in usable]
        clusters = [group[0].cluster for group in usable]
        result[str(k)] = estimate(chances, clusters, proportion=True)
    return result


def _chance_to_pass(repeats: Sequence[Rollout], k: int, success_metric: str) -> float:
    """Return the chance that k of one example's replies, drawn at random, are not all wrong."""
    wrong = [rollout for rollout in repeats if rollout.value(success_metric) < 1]
    return 1 - math.comb(len(wrong), k) / math.comb(len(repeats), k)


def confusions(rollouts: Sequence[Rollout], success_metric: str) -> Counter[tuple[str, str]]:
    """Count the pairs of answer and guess, among the rollouts that earned nothing."""
    return Counter(
        (rollout.answer, rollout.guess)
        for rollout in rollouts
        if rollout.answer and rollout.value(success_metric) <= 0
    )


def by_label(rollouts: Sequence[Rollout]) -> LabelReport:
    """Return the precision, recall and F1 of each label that is an answer."""
    asked = Counter(rollout.answer for rollout in rollouts)
    guessed = Counter(rollout.guess for rollout in rollouts)
    right = Counter(rollout.answer for rollout in rollouts if rollout.answer == rollout.guess)
    labels: dict[str, LabelScores] = {}
    for label, support in sorted(asked.items()):
        labels[label] = {
            "precision": right[label] / max(guessed[label], 1),
            "recall": right[label] / support,
            "f1": 2 * right[label] / (guessed[label] + support),
            "support": support,
        }
    macro_f1 = fmean(scores["f1"] for scores in labels.values()) if labels else None
    return {"macro_f1": macro_f1, "labels": labels}


def summarize(rollouts: Sequence[Rollout], success_metric: str) -> Summary:
    """Return what the rollouts score. `success_metric` is their headline, and may be "reward"."""
    commonest = confusions(rollouts, success_metric).most_common(_CONFUSIONS_KEPT)
    return {
        "rollouts": len(rollouts),
        "metrics": estimates(rollouts),
        "levels": {level: estimates(group) for level, group in by_level(rollouts).items()},
        "pass_at_k": pass_at_k(rollouts, success_metric),
        "confusions": [
            {"answer": answer, "guess": guess, "count": count}
            for (answer, guess), count in commonest
        ],
    }


def written(value: Estimate) -> str:
    """Return an estimate as text, such as "0.500 [0.400, 0.600]"."""
    mean = f"{value['mean']:z.3f}"
    if value["low"] is None:
        return mean
    return f"{mean} [{value['low']:z.3f}, {value['high']:z.3f}]"
