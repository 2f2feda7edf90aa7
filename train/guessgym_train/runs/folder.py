"""What a training run keeps on disk. docs/formats.md describes it."""

import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from guessgym.errors import InputError
from guessgym.files import read_versioned, sole_writer, write_json
from guessgym.rollouts import Rollout
from guessgym_train.runs import migrations
from guessgym_train.runs.record import FORMAT_VERSION, RunRecord, Stored

StoredT = TypeVar("StoredT", bound=Stored)

# The stages in order, each with its title.
STAGES = {
    "base": "base",
    "warmup": "after warm-up",
    "demos": "after demos",
    "supervised": "supervised",
    "grpo": "after GRPO",
}
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")

_LOCK = ".run.json.lock"
_DISK_IS_FULL = re.compile("No space left|quota|write failed|unexpected pos|too large")


class RunFolder:
    """It reads and writes a run's JSON files. What it reads has today's format."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def holding(cls, adapter: str | Path) -> "RunFolder | None":
        """Return the run that `adapter` is, or of which it is a checkpoint or another adapter."""
        path = Path(adapter)
        if (path / "run.json").exists():
            return cls(path)
        if not (path / "adapter_config.json").exists():
            return None
        above = path.resolve().parent
        if not (above / "run.json").exists() and above.name in (*STAGES, "stages"):
            above = above.parent
        return cls(above) if (above / "run.json").exists() else None

    @classmethod
    def create(cls, name: str) -> "RunFolder":
        """Make a new folder in runs/, also when another run starts in the same second."""
        stem = re.sub(r"[^\w.-]+", "-", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        path = Path("runs", stem)
        attempt = 1
        while True:
            try:
                path.mkdir(parents=True)
                return cls(path)
            except FileExistsError:
                attempt += 1
                path = Path("runs", f"{stem}-{attempt}")

    def has(self, name: str) -> bool:
        """Return whether the folder has this file."""
        return (self.path / name).exists()

    def require_unused(self) -> None:
        """Refuse a folder that holds any file."""
        files = (path for path in self.path.rglob("*") if not path.is_dir())
        if self.path.is_file() or any(file.name != _LOCK for file in files):
            raise InputError(
                f"{self.path} is not empty. Choose another --output_dir, or continue the run "
                "in it with --resume_from_checkpoint."
            )

    def locked(self) -> AbstractContextManager[None]:
        """Keep other commands from training into this folder."""
        return sole_writer(self.path / "run.json")

    def write(self, name: str, content: Stored | Mapping[str, Any]) -> None:
        """Write a JSON file, marked with the format's version."""
        if isinstance(content, Stored):
            content = content.model_dump(mode="json")
        write_json(self.path / name, {"format_version": FORMAT_VERSION, **content})

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's content."""
        file = self.path / name
        stored = read_versioned(file, FORMAT_VERSION)
        try:
            return migrations.upgraded(file, stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file}: damaged ({error!r}).") from None

    def read_as(self, kind: type[StoredT], name: str) -> StoredT:
        """Return a JSON file's content, once it is seen to be of this kind."""
        try:
            return kind.model_validate(self.read(name))
        except ValidationError as error:
            problem = error.errors()[0]
            place = ".".join(str(part) for part in problem["loc"])
            raise InputError(f"{self.path / name}: damaged ({place}: {problem['msg']}).") from None

    def read_run(self) -> RunRecord:
        """Return the record of the run."""
        return self.read_as(RunRecord, "run.json")

    def write_stage(self, stage: str, rollouts: Sequence[Rollout]) -> None:
        """Keep a stage's held-out rollouts."""
        self.write(f"stages/{stage}.json", {"rollouts": [asdict(each) for each in rollouts]})

    def read_stages(self) -> dict[str, list[Rollout]]:
        """Return the held-out rollouts of each stage that has been scored, in order."""
        stages = {}
        for stage in STAGES:
            if self.has(f"stages/{stage}.json"):
                stored = self.read(f"stages/{stage}.json")["rollouts"]
                stages[stage] = [Rollout(**fields) for fields in stored]
        return stages

    def read_kept_stage(self) -> list[Rollout]:
        """Return the held-out rollouts of the adapter that a finished run has kept."""
        return self.read_stages()[self.read("summary.json")["kept"]]

    def stage_adapter(self, stage: str) -> Path:
        """Return where a stage's adapter lies while the run may yet prefer it to a later one."""
        return self.path / "stages" / stage


@contextmanager
def saving(folder: str | Path) -> Iterator[None]:
    """Wrap a library's saving, whose errors hide a full disk and whose weights are private."""
    try:
        yield
    except Exception as error:  # torch and safetensors each have their own.
        if not _DISK_IS_FULL.search(str(error)):
            raise
        raise InputError(f"Could not write to {folder}: the disk is full ({error}).") from None

    umask = os.umask(0o077)  # It can only be read by setting it.
    os.umask(umask)
    for weights in Path(folder).rglob("*.safetensors"):
        with suppress(FileNotFoundError):  # Another process may be removing an old checkpoint.
            weights.chmod(0o666 & ~umask)
