"""The paired difference of two evaluations, on the examples that both have."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

from guessgym.data.splits import grouped
from guessgym.errors import InputError, warn
from guessgym.evaluation.intervals import Estimate, paired_estimate
from guessgym.evaluation.statistics import metric_names
from guessgym.rollouts import Rollout, as_scored, headline_metric

_ExampleKey = tuple[str, str, str]


class Difference(Estimate):
    """The estimate of `b` minus `a`, which are a metric's means in the two evaluations."""

    a: float
    b: float


class Comparison(TypedDict):
    """The report of `guessgym compare --json`."""

    paired: int  # The examples that both evaluations have.
    unpaired: int
    metrics: dict[str, Difference]


class _Pair(NamedTuple):
    """One example's value in each evaluation, with its repeats averaged."""

    first: float
    second: float
    cluster: str


def compare(first: Sequence[Rollout], second: Sequence[Rollout]) -> Comparison:
    """Return second minus first in each metric that a score shows."""
    # If either side's rewards are graded, success is defined for neither.
    headline = headline_metric("success", [*first, *second])
    first = as_scored(first, headline)
    second = as_scored(second, headline)

    first_examples = set(map(_example_key, first))
    second_examples = set(map(_example_key, second))
    if first_examples.isdisjoint(second_examples):
        raise InputError("The two evaluations share no example: their task or data differ.")

    names = metric_names(first)
    one_sided = sorted(set(names) ^ set(metric_names(second)))
    if one_sided:
        warn(f"Left out metrics that only one evaluation has: {', '.join(one_sided)}.")

    metrics = {}
    for name in names:
        pairs = _pairs(first, second, name)
        if pairs:
            metrics[name] = _difference(pairs)
    return {
        "paired": len(first_examples & second_examples),
        "unpaired": len(first_examples ^ second_examples),
        "metrics": metrics,
    }


def paired_change(
    first: Sequence[Rollout], second: Sequence[Rollout], metric: str
) -> Estimate | None:
    """Return second minus first in `metric`, or None if no example has it in both.

    The change is significant at 5% if its interval leaves out 0.
    """
    pairs = _pairs(first, second, metric)
    if not pairs:
        return None
    difference = _difference(pairs)
    return {"mean": difference["mean"], "low": difference["low"], "high": difference["high"]}


def _difference(pairs: Sequence[_Pair]) -> Difference:
    first = [pair.first for pair in pairs]
    second = [pair.second for pair in pairs]
    clusters = [pair.cluster for pair in pairs]
    return {"a": fmean(first), "b": fmean(second), **paired_estimate(first, second, clusters)}


def _pairs(first: Sequence[Rollout], second: Sequence[Rollout], metric: str) -> list[_Pair]:
    """Return a pair for each example that has `metric` in both evaluations."""
    second_examples = _by_example(second, metric)
    pairs = []
    for key, before in _by_example(first, metric).items():
        if key in second_examples:
            after = second_examples[key]
            pairs.append(_Pair(_mean(before, metric), _mean(after, metric), before[0].cluster))
    return pairs


def _by_example(rollouts: Sequence[Rollout], metric: str) -> dict[_ExampleKey, list[Rollout]]:
    having = [rollout for rollout in rollouts if rollout.has(metric)]
    return {_example_key(group[0]): group for group in grouped(having, _example_key)}


def _example_key(rollout: Rollout) -> _ExampleKey:
    """Identify an example by more than its id, which other data may use for another row."""
    return rollout.id, rollout.text, rollout.answer


def _mean(rollouts: Sequence[Rollout], metric: str) -> float:
    return fmean(rollout.value(metric) for rollout in rollouts)
