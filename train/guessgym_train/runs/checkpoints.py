"""Where a run can go on from: its checkpoints of every stage, and which of them are whole."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from guessgym.errors import InputError, warn
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.record import Progress

# The stages that train, in order, each with the setting that counts its steps.
STEPS = {
    "warmup": "format_warmup_steps",
    "demos": "demo_steps",
    "supervised": "supervised_steps",
    "grpo": "max_steps",
}
_PROGRESS = "progress.json"  # It is written last, so it also marks a checkpoint as complete.

# What a checkpoint needs, each with the names that it has under several processes or sharding.
_NEEDED_FILES = {
    "adapter_config.json": r"adapter_config\.json",
    "adapter_model.safetensors": r"adapter_model\..*|.*_fsdp.*",
    "optimizer.pt": r"optimizer.*|global_step\d+",
    "scheduler.pt": r"scheduler\.pt|global_step\d+",
    "rng_state.pth": r"rng_state.*",
    "trainer_state.json": r"trainer_state\.json",
}


class Checkpoint(NamedTuple):
    """A checkpoint's folder, or that of a finished run, whose adapter stands in for one."""

    stage: str
    step: int
    path: Path

    @property
    def place(self) -> tuple[int, int]:
        """Return where it stands in a run, for sorting."""
        return list(STEPS).index(self.stage), self.step

    @property
    def earlier_stages(self) -> list[str]:
        """Return the stages that train before this one."""
        stages = list(STEPS)
        return stages[: stages.index(self.stage)]

    @property
    def weights_only(self) -> bool:
        """Return whether it is a finished run's adapter, which has no optimizer's state."""
        return checkpoint_at(self.path) is None

    def read_progress(self) -> Progress:
        """Return what the run had measured by then."""
        folder = RunFolder(self.path)
        if self.weights_only:
            return Progress.model_validate(
                folder.read("summary.json") | folder.read("history.json")
            )
        return folder.read_as(Progress, _PROGRESS)


def checkpoint_at(path: Path) -> Checkpoint | None:
    """Return the checkpoint that `path` is named as, if it is named as one."""
    name = re.fullmatch(r"checkpoint-(\d+)", path.name)
    if not name:
        return None
    above = path.parent
    is_in_stage_folder = above.name in STEPS and not (above / "run.json").exists()
    stage = above.name if is_in_stage_folder else "grpo"
    return Checkpoint(stage, int(name[1]), path)


def stage_folder(folder: RunFolder, stage: str) -> Path:
    """Return the folder that holds a stage's checkpoints."""
    return folder.path if stage == "grpo" else folder.path / stage


def checkpoints_of(folder: RunFolder) -> list[Checkpoint]:
    """Return a run's checkpoints, the earliest first."""
    by_place = {}
    finished = _finished_adapter(folder)
    if finished:
        by_place[finished.place] = finished  # A real checkpoint takes its place, if there is one.
    for stage in STEPS:
        for path in stage_folder(folder, stage).glob("checkpoint-*"):
            checkpoint = checkpoint_at(path)
            if checkpoint:
                by_place[checkpoint.place] = checkpoint
    return [by_place[place] for place in sorted(by_place)]


def _finished_adapter(folder: RunFolder) -> Checkpoint | None:
    if not (folder.has("summary.json") and folder.has("adapter_config.json")):
        return None
    summary = folder.read("summary.json")
    stage = summary["kept"]
    if stage not in STEPS or (stage == "grpo" and summary["stopped_early_from"]):
        return None
    return Checkpoint(stage, summary["config"][STEPS[stage]], folder.path)


def complete_checkpoint(folder: RunFolder, stage: str, step: int, progress: Progress) -> None:
    """Mark the checkpoint that a trainer has just saved as complete."""
    checkpoint = RunFolder(stage_folder(folder, stage) / f"checkpoint-{step}")
    checkpoint.write(_PROGRESS, progress)


def choose_checkpoint(folder: RunFolder, asked: Path) -> Checkpoint | None:
    """Return `asked` if it names one, and else the latest that is whole, if any was completed."""
    named = checkpoint_at(asked)
    if named:
        fault = damage(named)
        if fault:
            raise InputError(f"{asked} {fault}. Resume from {folder.path} for the last whole one.")
        return named

    faults: list[str] = []
    for checkpoint in reversed(checkpoints_of(folder)):
        fault = damage(checkpoint)
        if not fault:
            if faults:
                warn(f"{'; '.join(faults)}, so the checkpoint before it is used.")
            return checkpoint
        was_completed = (checkpoint.path / _PROGRESS).exists()
        if was_completed:  # One that a crash cut short is nothing to warn of.
            faults.append(f"{checkpoint.path} {fault}")
    if faults:
        raise InputError(f"No checkpoint is whole: {'; '.join(faults)}.")
    return None


def remove_damaged_checkpoints(folder: RunFolder, after: Checkpoint | None) -> None:
    """Remove those after `after`. They would count among the newest, and push whole ones out."""
    for checkpoint in checkpoints_of(folder):
        is_later = after is None or checkpoint.place > after.place
        if is_later and damage(checkpoint):
            shutil.rmtree(checkpoint.path)


def damage(checkpoint: Checkpoint) -> str | None:
    """Say what is wrong with a checkpoint, if anything is."""
    if checkpoint.weights_only:
        return None
    if not (checkpoint.path / _PROGRESS).exists():
        return "was cut short"
    files = sorted(checkpoint.path.iterdir())
    for name, pattern in _NEEDED_FILES.items():
        if not any(re.fullmatch(pattern, file.name) for file in files):
            return f"lacks {name}"
    for file in files:
        if not _opens(file):
            return f"has a damaged {file.name}"
    return None


def _opens(file: Path) -> bool:
    if file.suffix in (".pt", ".pth"):
        return zipfile.is_zipfile(file)
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "numpy")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return False
    return True
