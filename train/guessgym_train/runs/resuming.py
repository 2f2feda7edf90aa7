"""Going on with a stopped run: its settings, what may not change, and what comes along."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from guessgym.errors import InputError, first_few, warn
from guessgym.registry import parse_task_arguments
from guessgym.secrets import masked_names
from guessgym_train.runs.checkpoints import STEPS, Checkpoint, checkpoint_at, checkpoints_of, damage
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import with_secrets
from guessgym_train.runs.trust import is_trusted, require_consent

_FIXED_BY_A_CHECKPOINT = (
    "objective",
    "learning_rate",
    "use_muon",
    "validation_size",
    "calibration_size",
    "lora_r",
    "lora_alpha",
    "lora_layers",
    "lora_target_modules",
)
# These run a model's own code or upload the model, so each command must ask for them anew.
_NEVER_INHERITED = re.compile(r"trust_remote_code|push_to_hub|hub_.*|trust")
# These can load code, or send something elsewhere. They are taken only from a trusted run.
_INHERITED_WITH_TRUST = re.compile(
    r"model_init_kwargs|attn_implementation|use_vllm|vllm_.*|deepspeed|fsdp.*|accelerator_config"
    r"|log_rows|log_completions.*|wandb_log_adapter|trackio.*|logging_dir|judge_.*"
)
_WHERE_TO_LOG = {"report_to": ("none", "wandb", ["none"], ["wandb"], []), "project": ("guessgym",)}


def run_to_resume(given: Mapping[str, Any]) -> RunFolder | None:
    """Return the run that `resume_from_checkpoint` names. Of several seeds, it is any one's."""
    resume = str(given.get("resume_from_checkpoint") or "false")
    if resume.lower() == "false":
        return None
    named = given.get("output_dir") if resume.lower() == "true" else resume
    if not named:
        raise InputError("--resume_from_checkpoint needs a run folder, or --output_dir.")
    path = Path(named)

    runs_of_seeds = sorted(path.glob("seed-*/run.json"))
    if runs_of_seeds:
        if not given.get("seeds"):
            raise InputError(f"{path} holds a run for each seed. Name them again with --seeds.")
        return RunFolder(runs_of_seeds[0].parent)

    checkpoint = checkpoint_at(path)
    if checkpoint is None:
        folder = RunFolder(path)
    elif checkpoint.stage == "grpo":
        folder = RunFolder(path.parent)
    else:
        folder = RunFolder(path.parent.parent)
    if not path.is_dir() or not folder.has("run.json"):
        raise InputError(f"{path}: no run or checkpoint to resume there.")
    return folder


def inherited_settings(earlier: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that a command takes from the run that it resumes."""
    require_consent(earlier, bool(given.get("trust")), replaced=given)
    record = earlier.read_run()
    trusted = given.get("trust") or is_trusted(record)

    inherited = {}
    withheld = []
    for name, value in record.settings.model_dump(exclude_unset=True).items():
        if value is None or _NEVER_INHERITED.fullmatch(name):
            continue
        if trusted or not _needs_trust(name, value):
            inherited[name] = value
        elif name not in given:
            withheld.append(f"--{name}")
    if withheld:
        warn(f"Without --trust, {first_few(withheld)} is not taken from {earlier.path}.")

    inherited["env_id"] = record.env_id
    inherited["env_args"] = _arguments(earlier, record.arguments, given, "env_args")
    inherited["eval_env_args"] = _arguments(earlier, record.eval_arguments, given, "eval_env_args")
    return inherited


def _needs_trust(name: str, value: object) -> bool:
    if name in _WHERE_TO_LOG:
        return value not in _WHERE_TO_LOG[name]
    return bool(value and _INHERITED_WITH_TRUST.fullmatch(name))


def _arguments(
    earlier: RunFolder, stored: Mapping[str, Any], given: Mapping[str, Any], setting: str
) -> str:
    """Return the env's arguments as JSON. Those given replace them, or fill in their secrets."""
    flag = f"--{setting}"
    if given.get(setting) is None:
        return json.dumps(with_secrets(earlier, stored, flag))
    arguments = parse_task_arguments(given[setting], flag)
    if masked_names(stored):
        arguments = with_secrets(earlier, {**stored, **arguments}, flag)
    return json.dumps(arguments)


def check_resumable(
    earlier: RunFolder, checkpoint: Checkpoint, settings: Mapping[str, Any], in_place: bool
) -> None:
    """Refuse settings that would spoil the run, and overwriting a later checkpoint."""
    counter = STEPS[checkpoint.stage]
    if settings[counter] < checkpoint.step:
        raise InputError(f"{checkpoint.path} is past --{counter} {settings[counter]}.")

    for name, value in _fixed_settings(earlier, checkpoint).items():
        if settings[name] != value:
            raise InputError(
                f"A checkpoint fixes --{name} at {value}. To change it, start a new run "
                f"with --init_adapter {checkpoint.path}."
            )

    if in_place:
        whole = [each for each in checkpoints_of(earlier) if not damage(each)]
        if whole and whole[-1].place > checkpoint.place:
            raise InputError(
                f"Resuming from {checkpoint.path.name} would overwrite {whole[-1].path.name}. "
                "Give a new --output_dir."
            )


def _fixed_settings(earlier: RunFolder, checkpoint: Checkpoint) -> dict[str, Any]:
    before = earlier.read_run().settings.model_dump()
    steps_done = [STEPS[stage] for stage in checkpoint.earlier_stages]
    fixed = {
        name: before[name] for name in (*_FIXED_BY_A_CHECKPOINT, *steps_done) if name in before
    }
    if checkpoint.stage == "demos":
        fixed["demo_learning_rate"] = before["demo_learning_rate"]

    adapter_config = json.loads((checkpoint.path / "adapter_config.json").read_bytes())
    base = adapter_config["base_model_name_or_path"]
    has_been_moved = Path(base).is_absolute() and not Path(base).exists()
    if not has_been_moved:
        fixed["model_name_or_path"] = base

    if checkpoint.weights_only:  # With no optimizer's state, only a later stage can follow.
        fixed[STEPS[checkpoint.stage]] = checkpoint.step
    return fixed


def carry_over(earlier: RunFolder, checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Give a new folder what the earlier run had stored by the time of `checkpoint`."""
    finished = ["base", *checkpoint.earlier_stages]
    for stage, rollouts in earlier.read_stages().items():
        if stage in finished:
            folder.write_stage(stage, rollouts)
            if earlier.stage_adapter(stage).is_dir():
                shutil.copytree(earlier.stage_adapter(stage), folder.stage_adapter(stage))
    if has_best_of(earlier, checkpoint):
        shutil.copytree(earlier.path / "best", folder.path / "best")


def has_best_of(earlier: RunFolder, checkpoint: Checkpoint) -> bool:
    """Return whether `best/` still holds the adapter that was best at `checkpoint`."""
    best = checkpoint.read_progress().best
    if best is None or not earlier.has("best"):
        return False
    whole = [each for each in checkpoints_of(earlier) if not damage(each)]
    steps = [later.step for later in (each.read_progress().best for each in whole) if later]
    if earlier.has("summary.json") and earlier.read("summary.json")["best"]:
        steps.append(earlier.read("summary.json")["best"]["step"])
    return best.step == max(steps, default=best.step)
