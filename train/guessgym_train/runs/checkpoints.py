"""Where a run can go on from: its checkpoints of every stage, and which of them are whole."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from guessgym.errors import InputError, warn
from guessgym_train.runs.folder import RunFolder

# The stages that train, in order, each with the setting that counts its steps.
STEPS = {
    "warmup": "format_warmup_steps",
    "demos": "demo_steps",
    "supervised": "supervised_steps",
    "grpo": "max_steps",
}
PROGRESS = "progress.json"  # written after all else, so it also marks a checkpoint as complete
# Each with the names that it has under several processes or sharding.
_NEEDED = {
    "adapter_config.json": r"adapter_config\.json",
    "adapter_model.safetensors": r"adapter_model\..*|.*_fsdp.*",
    "optimizer.pt": r"optimizer.*|global_step\d+",
    "scheduler.pt": r"scheduler\.pt|global_step\d+",
    "rng_state.pth": r"rng_state.*",
    "trainer_state.json": r"trainer_state\.json",
}


class Checkpoint(NamedTuple):
    stage: str
    step: int
    path: Path

    @property
    def place(self) -> tuple[int, int]:
        return list(STEPS).index(self.stage), self.step

    @property
    def weights_only(self) -> bool:
        """The adapter of a finished run."""
        return not checkpoint_at(self.path)


def checkpoint_at(path: Path) -> Checkpoint | None:
    """None if `path` is not named as one."""
    name, above = re.fullmatch(r"checkpoint-(\d+)", path.name), path.parent
    own = above.name in STEPS and not (above / "run.json").exists()
    return Checkpoint(above.name if own else "grpo", int(name[1]), path) if name else None


def stage_folder(folder: RunFolder, stage: str) -> Path:
    return folder.path if stage == "grpo" else folder.path / stage


def checkpoints_of(folder: RunFolder) -> list[Checkpoint]:
    """The earliest first. A finished run's adapter counts, if no checkpoint stands for it."""
    paths = (path for stage in STEPS for path in stage_folder(folder, stage).glob("checkpoint-*"))
    found = {each.place: each for each in map(checkpoint_at, paths) if each}
    if all((folder.path / name).exists() for name in ("summary.json", "adapter_config.json")):
        config = folder.read("summary.json")["config"]
        for stage in [stage for stage, name in STEPS.items() if config.get(name)][-1:]:
            last = Checkpoint(stage, config[STEPS[stage]], folder.path)
            found.setdefault(last.place, last)
    return [found[place] for place in sorted(found)]


def complete_checkpoint(folder: RunFolder, stage: str, step: int, progress: dict[str, Any]) -> None:
    RunFolder(stage_folder(folder, stage)).write(f"checkpoint-{step}/{PROGRESS}", progress)


def choose_checkpoint(folder: RunFolder, asked: Path) -> Checkpoint | None:
    """`asked` if it names one, or else the latest that is whole. None if none was completed."""
    if named := checkpoint_at(asked):
        if fault := damage(named):
            raise InputError(f"{asked} {fault}. Resume from {folder.path} for the last whole one.")
        return named
    faults: list[str] = []
    for checkpoint in reversed(checkpoints_of(folder)):
        if not (fault := damage(checkpoint)):
            if faults:
                warn(f"{'; '.join(faults)}, so the checkpoint before it is used.")
            return checkpoint
        if (checkpoint.path / PROGRESS).exists():
            faults.append(f"{checkpoint.path} {fault}")
    if faults:
        raise InputError(f"No checkpoint is whole: {'; '.join(faults)}.")
    return None


def remove_damaged_checkpoints(folder: RunFolder, after: Checkpoint | None) -> None:
    """They would count among the newest, for which whole ones are removed."""
    for checkpoint in checkpoints_of(folder):
        if (not after or checkpoint.place > after.place) and damage(checkpoint):
            shutil.rmtree(checkpoint.path)


def damage(checkpoint: Checkpoint) -> str | None:
    if checkpoint.weights_only:
        return None
    if not (checkpoint.path / PROGRESS).exists():
        return "was cut short"
    files = sorted(checkpoint.path.iterdir())
    for name, pattern in _NEEDED.items():
        if not any(re.fullmatch(pattern, file.name) for file in files):
            return f"lacks {name}"
    return next((f"has a damaged {file.name}" for file in files if not _opens(file)), None)


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "numpy")
        elif file.suffix == ".json":
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return False
    return file.suffix not in (".pt", ".pth") or zipfile.is_zipfile(file)
