"""Saying in words what a run did: whether it learned, what each stage added, and what was kept.

Two stages are compared on the same held-out examples, by a paired test at 5%.
"""

from itertools import pairwise
from typing import Literal

from guessgym.evaluation.comparison import paired_change
from guessgym.evaluation.statistics import written
from guessgym_train.runs.summary import Played, Summary, row_titles

_SUBJECTS = {
    "warmup": "The warm-up",
    "demos": "Imitating the demos",
    "supervised": "Supervised training",
    "grpo": "GRPO",
}


def verdict(summary: Summary, stages: Played) -> list[str]:
    """Return the verdict as sentences. The first is on the adapter that was kept."""
    titles = row_titles(summary)
    ran = [stage for stage in stages if stage in titles]
    sentences = []
    if len(ran) > 1 and all(stages[stage] for stage in ran):
        sentences.append(_on_the_whole(summary, stages, ran))
        sentences += [_on_a_stage(summary, stages, *pair) for pair in pairwise(ran)]
        sentences += _on_the_best_baseline(summary)
    if summary["stopped_early_from"]:
        sentences.append(
            "GRPO stopped early, since the demos had already solved the train rows. To go on, "
            f"resume with --max_steps above {summary['stopped_early_from']}."
        )
    if ran and summary["kept"] != ran[-1]:
        sentences.append(_on_the_choice(summary, ran[-1]))
    return sentences


def _on_the_whole(summary: Summary, stages: Played, ran: list[str]) -> str:
    metric = summary["success_metric"]
    kept = summary["kept"]
    if kept == "base":
        return "The run did not improve the model, so its adapter is as it was at the start."

    change = f"{metric} went from {_mean(summary, 'base'):.3f} to {_mean(summary, kept):.3f}"
    direction = _direction(summary, stages, "base", kept)
    if direction == "down":
        return f"The run made the model worse: {change}."
    if direction == "unclear":
        return f"It is not clear that the run learned: {change}, which may be noise."

    chance = summary["baselines"].get("chance", {}).get(metric)
    lowest = summary["intervals"][kept][metric]["low"]
    if chance and chance["high"] is not None and lowest is not None and lowest <= chance["high"]:
        return f"The run does not clearly beat chance, at {chance['mean']:.3f}: {change}."
    for stage in ran[1 : ran.index(kept)]:
        if _direction(summary, stages, stage, kept) == "down":
            return f"The run lost part of what it had learned: {change}."
    return f"The run learned: {change}."


def _on_a_stage(summary: Summary, stages: Played, before: str, stage: str) -> str:
    metric = summary["success_metric"]
    verbs = {"up": "raised", "down": "lowered", "unclear": "did not clearly change"}
    verb = verbs[_direction(summary, stages, before, stage)]
    figures = f"{_mean(summary, before):.3f} to {_mean(summary, stage):.3f}"
    change = paired_change(stages[before], stages[stage], metric)
    if change:
        figures += f", a change of {written(change)}"
    return f"{_SUBJECTS[stage]} {verb} {metric}: {figures}."


def _on_the_best_baseline(summary: Summary) -> list[str]:
    metric = summary["success_metric"]
    means = {name: found[metric]["mean"] for name, found in summary["baselines"].items()}
    if not means:
        return []
    best = max(means, key=lambda name: means[name])
    comparison = ", which is higher" if means[best] > _mean(summary, summary["kept"]) else ""
    return [f"The best baseline is {best}, at {means[best]:.3f}{comparison}."]


def _on_the_choice(summary: Summary, last: str) -> str:
    titles = row_titles(summary)
    measure = "reward" if summary["success_metric"] == "reward" else "success"
    kept_score = summary["train_scores"][summary["kept"]]
    last_score = summary["train_scores"][last]
    return (
        f'The adapter that is kept is "{titles[summary["kept"]]}". On {kept_score["examples"]} '
        f'rows of train it scores {kept_score[measure]:.3f}, and "{titles[last]}" '
        f"{last_score[measure]:.3f}."
    )


def _direction(
    summary: Summary, stages: Played, first: str, second: str
) -> Literal["up", "down", "unclear"]:
    change = paired_change(stages[first], stages[second], summary["success_metric"])
    if change is None or change["low"] is None or change["high"] is None:
        return "unclear"
    if change["low"] > 0:
        return "up"
    if change["high"] < 0:
        return "down"
    return "unclear"


def _mean(summary: Summary, stage: str) -> float:
    return float(summary["stages"][stage][summary["success_metric"]])
