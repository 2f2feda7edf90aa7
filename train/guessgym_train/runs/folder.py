"""What a training run keeps on disk. docs/formats.md describes it."""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from guessgym.errors import InputError
from guessgym.files import read_versioned, sole_writer, write_json
from guessgym.rollouts import Rollout

FORMAT_VERSION = 3
STAGES = {
    "base": "base",
    "warmup": "after warm-up",
    "demos": "after demos",
    "supervised": "supervised",
    "grpo": "after GRPO",
}
TEXT_SLOT = "{{text}}"  # where a new text goes in the stored prompt
_LOCK = ".run.json.lock"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @classmethod
    def holding(cls, adapter: str | Path) -> "RunFolder | None":
        """The run that `adapter` is, or is a checkpoint or the best adapter of."""
        path = Path(adapter)
        if not (path / "adapter_config.json").exists() and not (path / "run.json").exists():
            return None
        places = [path, *path.parents][: 3 if path.parent.name in STAGES else 2]
        return next((cls(p) for p in places if (p / "run.json").exists()), None)

    @classmethod
    def create(cls, name: str) -> "RunFolder":
        """A new folder in runs/, also when another run starts in the same second."""
        stem = re.sub(r"[^\w.-]+", "-", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        for attempt in count(1):
            with suppress(FileExistsError):
                (path := Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")).mkdir(
                    parents=True
                )
                break
        return cls(path)

    def require_unused(self) -> None:
        used = (p for p in self.path.rglob("*") if not p.is_dir() and p.name != _LOCK)
        if self.path.is_file() or any(used):
            raise InputError(
                f"{self.path} is not empty. Choose another --output_dir, or continue the run "
                "in it with --resume_from_checkpoint."
            )

    def locked(self) -> AbstractContextManager[None]:
        return sole_writer(self.path / "run.json")

    def write(self, name: str, record: dict[str, Any]) -> None:
        write_json(self.path / name, {"format_version": FORMAT_VERSION, **record})

    def read(self, name: str) -> dict[str, Any]:
        return read_versioned(self.path / name, FORMAT_VERSION)

    def read_run(self) -> dict[str, Any]:
        run = self.read("run.json")
        if run["format_version"] == 1:
            settings = {"objective": "advantage", "word_dropout": 0.0, **run["settings"]}
            if isinstance(options := settings.get("chat_template_kwargs"), str):
                settings["chat_template_kwargs"] = json.loads(options)
            run = {"eval_arguments": {}, "paths": {}, "source_hash": None, "wrapped": False} | run
            run["settings"] = settings
        old_beer = run["format_version"] < 3 and str(run["task_class"]).startswith("CzechBeer")
        if old_beer and run["task_arguments"].get("eval_size") == 40:
            del run["task_arguments"]["eval_size"]  # it was taken for the default: at most half
        if run["format_version"] < 3:
            run["settings"]["history"] = "all"
            if run["env_id"].startswith("reasoning-gym/"):
                run["task_arguments"].setdefault("size", 2000)  # however slow the generator
        return run

    def write_stage(self, stage: str, rollouts: Sequence[Rollout]) -> None:
        self.write(f"stages/{stage}.json", {"rollouts": [asdict(r) for r in rollouts]})

    def read_stages(self) -> dict[str, list[Rollout]]:
        return {
            stage: [Rollout(**record) for record in self.read(f"stages/{stage}.json")["rollouts"]]
            for stage in STAGES
            if (self.path / "stages" / f"{stage}.json").exists()
        }


@contextmanager
def saving(folder: str | Path) -> Iterator[None]:
    """Around a library's saving, whose errors hide a full disk, and whose weights are private."""
    try:
        yield
    except Exception as error:  # torch and safetensors each have their own
        if not re.search("No space left|quota|write failed|unexpected pos|too large", str(error)):
            raise
        raise InputError(f"Could not write to {folder}: the disk is full ({error}).") from None
    os.umask(mask := os.umask(0o077))
    for weights in Path(folder).rglob("*.safetensors"):
        with suppress(FileNotFoundError):  # another process may be removing an old checkpoint
            weights.chmod(0o666 & ~mask)
