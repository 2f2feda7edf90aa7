"""One run for each of several seeds, and their spread."""

import gc
import re
import shlex
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list

from guessgym.errors import InputError
from guessgym.terminal import print_table, say
from guessgym_train.config import TrainConfig, defaults
from guessgym_train.recipe.interruptions import Interruptions
from guessgym_train.recipe.processes import together
from guessgym_train.runs.dashboards.report import write_report
from guessgym_train.runs.folder import STAGES, RunFolder
from guessgym_train.runs.resuming import run_to_resume

# Settings that change nothing in what a finished seed has learned, or that resuming checks.
_MAY_DIFFER = re.compile(
    r"seeds?|.*_dir|resume_.*|(eval_)?env.*|model_.*|init_adapter|hub_token|use_cpu|num_threads"
    r"|(max|demo|supervised|format_warmup|eval|logging)_steps|num_train_epochs|save_.*|max_eval_examples"
    r"|report_to|project|run_name|wandb_.*|log_.*|prefix_cache_mb|tree_token_budget|fit_to_data"
    r"|(eval_)?dataset|reward|tools|demos"
)


def train_each_seed(
    config: TrainConfig, train: Callable[[TrainConfig], object], interruptions: Interruptions
) -> dict[str, Any]:
    """Runs go to `seed-N` in the output folder. Returns what its `seeds.json` holds."""
    seeds, is_main = _parse(config.seeds), config.process_index == 0
    earlier, named = run_to_resume(config.given), config.given.get("output_dir")
    if earlier and not earlier.path.name.startswith("seed-"):
        raise InputError(f"{earlier.path} is one run, so it is resumed without --seeds.")
    if earlier:
        named = earlier.path.parent
    elif named:
        together(RunFolder(named).require_unused)
    else:
        [named] = broadcast_object_list([RunFolder.create("seeds").path if is_main else None])
    folder, runs = RunFolder(named), [RunFolder(Path(named, f"seed-{seed}")) for seed in seeds]
    begun = [run for run in runs if (run.path / "run.json").exists()]
    for run in begun:
        _check_alike(run, config)
    interruptions.resume_with = f"{shlex.quote(str(named))} --seeds {','.join(map(str, seeds))}"
    # Those that have begun come first, since resuming one may refuse a setting.
    for seed, run in sorted(zip(seeds, runs, strict=True), key=lambda pair: pair[1] not in begun):
        resume = str(run.path) if run in begun else None
        place = {"output_dir": str(run.path), "resume_from_checkpoint": resume}
        train(config.changed(seed=seed, seeds=None, **place))
        gc.collect()  # the last model, before the next is loaded
    if not is_main:
        return {}
    summaries = [run.read("summary.json") for run in runs]
    spread = {
        stage: {name: _spread([s["stages"][stage].get(name) for s in summaries]) for name in scores}
        for stage, scores in summaries[0]["stages"].items()
    }
    metric = summaries[0]["success_metric"]
    folder.write("seeds.json", {"seeds": seeds, "success_metric": metric, "stages": spread})
    write_report(runs, folder.path / "report.html")
    rows = [
        [STAGES[stage], *(_written(scores[name]) for name in (metric, "reward"))]
        for stage, scores in spread.items()
        if scores
    ]
    title = f"\nMean ± standard deviation (lowest to highest) over the seeds {config.seeds}"
    print_table(title, ["", metric, "reward"], rows)
    say(f"report.html and seeds.json are in {folder.path}")
    return folder.read("seeds.json")


def _check_alike(run: RunFolder, config: TrainConfig) -> None:
    before = defaults(True) | run.read_run()["settings"]
    for name in config.given.keys() & config.settings.keys():
        if config.settings[name] not in (before.get(name), None) and not _MAY_DIFFER.fullmatch(
            name
        ):
            raise InputError(
                f"{run.path} has --{name} {before.get(name)}, and seeds are compared only under "
                "the same settings. Start anew in another --output_dir."
            )


def _parse(written: Any) -> list[int]:
    parts = re.findall(r"[^\s,\[\]()]+", str(written))
    if not parts or not all(map(str.isdecimal, parts)) or len(set(map(int, parts))) < len(parts):
        raise InputError(f"--seeds must be different whole numbers, as in 1,2,3, not {written!r}.")
    return list(map(int, parts))


def _spread(values: list[float | None]) -> dict[str, Any]:
    known = [value for value in values if value is not None]
    deviation = statistics.stdev(known) if len(known) > 1 else None
    return {"mean": statistics.fmean(known), "std": deviation, "values": known}


def _written(spread: dict[str, Any]) -> str:
    deviation = "" if spread["std"] is None else f" ± {spread['std']:.3f}"
    values = spread["values"]
    return f"{spread['mean']:.3f}{deviation} ({min(values):.3f} to {max(values):.3f})"
