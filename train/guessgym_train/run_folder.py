"""What a training run keeps on disk. docs/formats.md describes it."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from guessgym.errors import InputError
from guessgym.files import read_versioned, write_json
from guessgym.rollouts import Rollout

FORMAT_VERSION = 1
STAGES = {
    "base": "base",
    "warmup": "after warm-up",
    "supervised": "supervised",
    "grpo": "after GRPO",
}
TEXT_SLOT = "{{text}}"  # where a new text goes in the stored prompt
# Written after all else in a checkpoint, so it also marks the checkpoint as complete.
_PROGRESS = "progress.json"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def holding(cls, adapter: str | Path) -> "RunFolder | None":
        """The run that `adapter` is, or is a checkpoint or the best adapter of."""
        path = Path(adapter)
        if not (path / "adapter_config.json").exists() and not (path / "run.json").exists():
            return None
        return next((cls(p) for p in (path, path.parent) if (p / "run.json").exists()), None)

    @classmethod
    def to_resume(cls, resume: str | bool | None, output_dir: str | None) -> "RunFolder | None":
        """The run that `--resume_from_checkpoint` means: true, a run or one of its checkpoints."""
        if not resume or str(resume).lower() == "false":
            return None
        named = output_dir if str(resume).lower() == "true" else str(resume)
        if named is None:
            raise InputError("--resume_from_checkpoint needs a run folder, or --output_dir.")
        path = Path(named)
        folder = cls(path.parent if _CHECKPOINT.fullmatch(path.name) else path)
        if not path.is_dir() or not (folder.path / "run.json").exists():
            raise InputError(f"{path}: no run or checkpoint to resume there.")
        return folder

    def checkpoint(self, resume: str | bool | None) -> Path | None:
        """The named checkpoint, or else the latest complete one."""
        complete = [path for path in self._checkpoints() if (path / _PROGRESS).exists()]
        named = Path(str(resume))
        if not _CHECKPOINT.fullmatch(named.name):
            return complete[-1] if complete else None
        if not (named / _PROGRESS).exists():
            raise InputError(
                f"{named} was cut short. Resume from {self.path} to use the last complete one."
            )
        return named

    def remove_torn_checkpoints(self) -> None:
        for path in self._checkpoints():
            if not (path / _PROGRESS).exists():
                shutil.rmtree(path)

    def require_unused(self) -> None:
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise InputError(
                f"{self.path} is not empty. Choose another --output_dir, or continue the run "
                "in it with --resume_from_checkpoint."
            )

    def write(self, name: str, record: dict[str, Any]) -> None:
        write_json(self.path / name, {"format_version": FORMAT_VERSION, **record})

    def read(self, name: str) -> dict[str, Any]:
        return read_versioned(self.path / name, FORMAT_VERSION)

    def read_run(self) -> dict[str, Any]:
        return self.read("run.json")

    def write_stage(self, stage: str, rollouts: Sequence[Rollout]) -> None:
        self.write(f"stages/{stage}.json", {"rollouts": [asdict(r) for r in rollouts]})

    def read_stages(self) -> dict[str, list[Rollout]]:
        return {
            stage: [Rollout(**record) for record in self.read(f"stages/{stage}.json")["rollouts"]]
            for stage in STAGES
            if (self.path / "stages" / f"{stage}.json").exists()
        }

    def complete_checkpoint(self, step: int, progress: dict[str, Any]) -> None:
        self.write(f"checkpoint-{step}/{_PROGRESS}", progress)

    def read_progress(self, checkpoint: Path) -> dict[str, Any]:
        return read_versioned(checkpoint / _PROGRESS, FORMAT_VERSION)

    def _checkpoints(self) -> list[Path]:
        numbered = [(_CHECKPOINT.fullmatch(path.name), path) for path in self.path.iterdir()]
        return [path for _, path in sorted((int(name[1]), path) for name, path in numbered if name)]
