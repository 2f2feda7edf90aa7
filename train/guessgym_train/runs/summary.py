"""The scores in `summary.json`, and their table."""

from collections.abc import Mapping, Sequence
from typing import Any

from guessgym.adapters.tasks import NAMES_A_LABEL
from guessgym.evaluation.statistics import by_label, by_level, estimates, means, written
from guessgym.rollouts import Rollout
from guessgym.terminal import print_table, say
from guessgym_train.runs.folder import STAGES

Played = Mapping[str, Sequence[Rollout]]


def scores(stages: Played, baselines: Played, has_labels: bool) -> dict[str, Any]:
    last = list(stages.values())[-1]
    return {
        "stages": {stage: means(rollouts) for stage, rollouts in stages.items()},
        "intervals": {stage: estimates(rollouts) for stage, rollouts in stages.items()},
        "levels": {
            name: {level: means(group) for level, group in by_level(rollouts).items()}
            for name, rollouts in {**stages, **baselines}.items()
        },
        "baselines": {name: estimates(played) for name, played in baselines.items() if played},
        **by_label(last if has_labels else []),
        "truncated": sum(rollout.truncated for rollout in last),
    }


def row_titles(summary: Mapping[str, Any]) -> dict[str, str]:
    """Of the stages that ran, and of the baselines."""
    config, titles = summary["config"], {n: STAGES.get(n, n) for n in summary["intervals"]}
    if not config.get("format_warmup_steps"):
        titles.pop("warmup", None)
    if config.get("init_adapter"):
        titles["base"] = "first adapter"
    return titles | {name: name for name in summary["baselines"]}


def verdict(summary: Mapping[str, Any]) -> str:
    """Whether the run learned, by whether the intervals overlap."""
    metric, titles = summary["success_metric"], row_titles(summary)
    stages = [name for name, found in summary["intervals"].items() if found and name in titles]
    if len(stages) < 2:
        return ""
    first, last = (summary["intervals"][stage][metric] for stage in (stages[0], stages[-1]))
    chance = summary["baselines"].get("chance", {}).get(metric)
    change = f"{metric} went from {first['mean']:.3f} to {last['mean']:.3f}"
    if last["low"] is not None and last["high"] < first["low"]:
        return f"The run made the model worse: {change}."
    if last["low"] is None or last["low"] <= first["high"]:
        return f"It is not clear that the run learned: {change}, and the intervals overlap."
    if chance and last["low"] <= chance["high"]:
        return f"The run does not clearly beat chance, at {chance['mean']:.3f}: {change}."
    return f"The run learned: {change}."


def side_columns(summary: Mapping[str, Any], format_metric: str | None) -> dict[str, str]:
    """The metrics that are shown beside success, by title."""
    measured = list(summary["stages"].values())[-1]
    weighted = f"{summary['success_metric']}_weighted" if "hints" in measured else None
    titles = {"format": format_metric, "weighted": weighted}
    titles |= {name: name for name in (NAMES_A_LABEL, "hints", "turns", "reward")}
    return {title: name for title, name in titles.items() if name and name in measured}


def print_summary(summary: Mapping[str, Any], format_metric: str | None) -> None:
    metric, by_stage = summary["success_metric"], summary["levels"]
    levels = [level for level in by_stage["base"] if level != "all"]
    columns, titles = side_columns(summary, format_metric), row_titles(summary)
    rows = [
        [
            titles[name],
            written(found[metric]),
            *(f"{by_stage[name][level][metric]:.2f}" for level in levels),
            *(f"{found[n]['mean']:.3f}" if n in found else "" for n in columns.values()),
        ]
        for name, found in (summary["intervals"] | summary["baselines"]).items()
        if found and name in titles
    ]
    if rows:
        title = f"\n{metric} on {summary['eval_examples']} held-out examples, greedy decoding"
        print_table(title, ["", "all [95% interval]", *levels, *columns], rows)
        say(verdict(summary))
    if summary["macro_f1"] is not None:
        say(f"Macro F1: {summary['macro_f1']:.3f}")
    if (calibration := summary["calibration"]) and calibration["error"] is not None:
        said = "Confidence is fitted on {rows} train rows. Calibration error on eval: {error:.3f}"
        say(said.format_map(calibration))
    if summary["truncated"]:
        say(f"Episodes ended at --max_turns, or by the model's context: {summary['truncated']}")
