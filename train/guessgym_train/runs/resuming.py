"""Going on with a stopped run: its settings, what may not change, and what comes along."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guessgym.errors import InputError
from guessgym_train.runs.checkpoints import (
    PROGRESS,
    STEPS,
    Checkpoint,
    checkpoint_at,
    checkpoints_of,
    damage,
)
from guessgym_train.runs.folder import RunFolder

_FIXED_BY_A_CHECKPOINT = (
    *("objective", "learning_rate", "use_muon", "validation_size", "calibration_size"),
    *("lora_r", "lora_alpha", "lora_layers", "lora_target_modules"),
)


def run_to_resume(given: Mapping[str, Any]) -> RunFolder | None:
    """`resume_from_checkpoint` is true, a run or a checkpoint. Of several seeds, any one's run."""
    resume = str(given.get("resume_from_checkpoint") or "false")
    if resume.lower() == "false":
        return None
    if not (named := given.get("output_dir") if resume.lower() == "true" else resume):
        raise InputError("--resume_from_checkpoint needs a run folder, or --output_dir.")
    path = Path(named)
    if of_a_seed := min(path.glob("seed-*/run.json"), default=None):
        if not given.get("seeds"):
            raise InputError(f"{path} holds a run for each seed. Name them again with --seeds.")
        return RunFolder(of_a_seed.parent)
    checkpoint = checkpoint_at(path)
    folder = RunFolder(path.parents[checkpoint.stage != "grpo"] if checkpoint else path)
    if not path.is_dir() or not (folder.path / "run.json").exists():
        raise InputError(f"{path}: no run or checkpoint to resume there.")
    return folder


def with_resumed_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    if not (earlier := run_to_resume(given)):
        return dict(given)
    run = earlier.read_run()
    environment = {  # as it is found from any folder
        "env_id": run["env_id"],
        "env_args": json.dumps(run["task_arguments"] | run["paths"]),
        "eval_env_args": json.dumps(run["eval_arguments"]),
    }
    return {**run["settings"], **environment, **given}


def check_resumable(
    earlier: RunFolder, checkpoint: Checkpoint, settings: Mapping[str, Any], in_place: bool
) -> None:
    before, path = earlier.read_run()["settings"], checkpoint.path
    *done, counter = list(STEPS.values())[: checkpoint.place[0] + 1]
    fixed = {name: before[name] for name in (*_FIXED_BY_A_CHECKPOINT, *done) if name in before}
    base = json.loads((path / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    if Path(base).exists() or not Path(base).is_absolute():  # else its folder has been moved
        fixed["model_name_or_path"] = base
    if settings[counter] < checkpoint.step:
        raise InputError(f"{path} is past --{counter} {settings[counter]}.")
    if checkpoint.weights_only:  # with no optimizer's state, only a later stage can follow
        fixed[counter] = checkpoint.step
    for name, value in fixed.items():
        if settings[name] != value:
            raise InputError(
                f"A checkpoint fixes --{name} at {value}. To change it, start a new run "
                f"with --init_adapter {path}."
            )
    later = [c for c in checkpoints_of(earlier) if c.place > checkpoint.place and not damage(c)]
    if in_place and later:
        raise InputError(
            f"Resuming from {path.name} would overwrite {later[-1].path.name}. "
            "Give a new --output_dir."
        )


def carry_over(earlier: RunFolder, checkpoint: Checkpoint, folder: RunFolder) -> dict[str, Any]:
    """The progress at `checkpoint`. A new folder also gets what the run had stored by then."""
    progress = _progress(checkpoint)
    if earlier.path.resolve() == folder.path.resolve():
        return progress
    for stage, rollouts in earlier.read_stages().items():
        if stage not in list(STEPS)[checkpoint.place[0] :]:
            folder.write_stage(stage, rollouts)
    if (best := progress["best"]) and best["step"] == _step_in_best(earlier):
        shutil.copytree(earlier.path / "best", folder.path / "best")
        return progress
    return progress | {"best": None}


def _progress(checkpoint: Checkpoint) -> dict[str, Any]:
    folder = RunFolder(checkpoint.path)
    if checkpoint.weights_only:
        return {"step_seconds": [], **folder.read("summary.json"), **folder.read("history.json")}
    return folder.read(PROGRESS)


def _step_in_best(folder: RunFolder) -> int | None:
    records = [_progress(each) for each in checkpoints_of(folder) if not damage(each)]
    records += [folder.read("summary.json")] if (folder.path / "summary.json").exists() else []
    steps = [record["best"]["step"] for record in records if record["best"]]
    return max(steps) if steps and (folder.path / "best").is_dir() else None
