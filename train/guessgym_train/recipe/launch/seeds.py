"""One run for each of several seeds, and their spread."""

import gc
import re
import shlex
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypedDict

from transformers import TrainingArguments

from guessgym.errors import InputError
from guessgym.terminal import print_table, say
from guessgym_train.models.hardware import checked_device
from guessgym_train.recipe.launch.interruptions import Interruptions
from guessgym_train.recipe.launch.processes import (
    is_main_process,
    new_shared_folder,
    run_and_share_errors,
)
from guessgym_train.runs.dashboards.report import write_report
from guessgym_train.runs.folder import STAGES, RunFolder
from guessgym_train.runs.resuming import run_to_resume
from guessgym_train.settings.config import DEFAULTS, TrainConfig
from guessgym_train.settings.request import Request

# These change nothing in what a finished seed has learned, or else resuming checks them itself.
_MAY_DIFFER = re.compile(
    r"seeds?|.*_dir|resume_.*|trust.*|use_cpu|num_threads|prefix_cache_mb|tree_token_budget"
    r"|(eval_)?env.*|(eval_)?dataset|reward|tools|demos|model_.*|init_adapter|fit_to_data"
    r"|(max|demo|supervised|format_warmup|eval|logging)_steps|num_train_epochs|max_eval_examples"
    r"|save_.*|report_to|project|run_name|wandb_.*|log_.*|hub_.*|push_to_hub"
)


class _Spread(TypedDict):
    mean: float
    std: float | None
    values: list[float]


def train_each_seed(
    config: TrainConfig, train: Callable[[TrainConfig], object], interruptions: Interruptions
) -> dict[str, Any]:
    """Train into `seed-N` for each seed, and return what `seeds.json` holds."""
    seeds = _parse(config.seeds)
    config = _with_resumed_settings(config)
    _join_processes(config)
    folder = _folder(config)
    runs = {seed: RunFolder(folder.path / f"seed-{seed}") for seed in seeds}
    begun = [seed for seed in seeds if runs[seed].has("run.json")]
    for seed in begun:
        _require_alike(runs[seed], config)

    listed = ",".join(str(seed) for seed in seeds)
    interruptions.resume_with = f"{shlex.quote(str(folder.path))} --seeds {listed}"
    # Those that have begun come first, since resuming one may refuse a setting.
    for seed in [*begun, *(seed for seed in seeds if seed not in begun)]:
        path = str(runs[seed].path)
        resume = path if seed in begun else None
        train(config.changed(seed=seed, seeds=None, output_dir=path, resume_from_checkpoint=resume))
        gc.collect()  # This frees the last model before the next is loaded.
    if not is_main_process():
        return {}

    summaries = [run.read("summary.json") for run in runs.values()]
    spreads = _spreads(summaries)
    metric = summaries[0]["success_metric"]
    folder.write("seeds.json", {"seeds": seeds, "success_metric": metric, "stages": spreads})
    write_report(list(runs.values()), folder.path / "report.html")
    _print(spreads, metric, listed)
    say(f"report.html and seeds.json are in {folder.path}")
    return folder.read("seeds.json")


def _parse(written: object) -> list[int]:
    parts = re.findall(r"[^\s,\[\]()]+", str(written))
    seeds = [int(part) for part in parts if part.isdecimal()]
    if not parts or len(set(seeds)) < len(parts):
        raise InputError(f"--seeds must be different whole numbers, as in 1,2,3, not {written!r}.")
    return seeds


def _with_resumed_settings(config: TrainConfig) -> TrainConfig:
    """Give the config the settings of the seeds that have begun, so that a new one is alike."""
    request = Request.of(config)
    if not request.earlier:
        return config
    return config.changed(**{name: choice.value for name, choice in request.chosen.items()})


def _join_processes(config: TrainConfig) -> None:
    """Connect to the launcher's other processes, which a run's own settings do only later."""
    use_cpu = checked_device().type == "cpu" if config.use_cpu is None else config.use_cpu
    TrainingArguments(
        use_cpu=use_cpu, ddp_backend=config.ddp_backend, ddp_timeout=config.ddp_timeout
    )


def _folder(config: TrainConfig) -> RunFolder:
    """Return the folder that holds the seeds' runs."""
    earlier = run_to_resume(config.given)
    if earlier:
        if not earlier.path.name.startswith("seed-"):
            raise InputError(f"{earlier.path} is one run, so it is resumed without --seeds.")
        return RunFolder(earlier.path.parent)
    if not config.output_dir:
        return RunFolder(new_shared_folder("seeds"))
    folder = RunFolder(Path(config.output_dir))
    run_and_share_errors(folder.require_unused)
    return folder


def _require_alike(run: RunFolder, config: TrainConfig) -> None:
    before = DEFAULTS | run.read_run().settings.model_dump()
    for name, value in config.given.items():
        if value not in (before.get(name), None) and not _MAY_DIFFER.fullmatch(name):
            raise InputError(
                f"{run.path} has --{name} {before.get(name)}, and seeds are compared only under "
                "the same settings. Start anew in another --output_dir."
            )


def _spreads(summaries: Sequence[dict[str, Any]]) -> dict[str, dict[str, _Spread]]:
    """Return the spread of each metric in each stage, and in the stages that the runs kept."""
    scores = {
        stage: [summary["stages"][stage] for summary in summaries]
        for stage in summaries[0]["stages"]
    }
    if any(summary["kept"] != list(summary["stages"])[-1] for summary in summaries):
        scores["kept"] = [summary["stages"][summary["kept"]] for summary in summaries]
    return {
        stage: {name: _spread(of_runs, name) for name in of_runs[0]}
        for stage, of_runs in scores.items()
    }


def _spread(scores_of_runs: Sequence[dict[str, float]], metric: str) -> _Spread:
    values = [scores[metric] for scores in scores_of_runs if metric in scores]
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return {"mean": statistics.fmean(values), "std": deviation, "values": values}


def _print(spreads: dict[str, dict[str, _Spread]], metric: str, seeds: str) -> None:
    names = list(dict.fromkeys([metric, "reward"]))
    rows = [
        [STAGES.get(stage, stage), *(_written(scores[name]) for name in names)]
        for stage, scores in spreads.items()
        if scores
    ]
    title = f"\nMean ± standard deviation (lowest to highest) over the seeds {seeds}"
    print_table(title, ["", *names], rows)


def _written(spread: _Spread) -> str:
    deviation = "" if spread["std"] is None else f" ± {spread['std']:.3f}"
    values = spread["values"]
    return f"{spread['mean']:.3f}{deviation} ({min(values):.3f} to {max(values):.3f})"
