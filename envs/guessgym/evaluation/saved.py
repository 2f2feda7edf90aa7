"""A saved evaluation: `evaluation.json` with its settings, and `rollouts.jsonl`."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from guessgym.errors import InputError
from guessgym.files import Journal, read_versioned, write_json
from guessgym.rollouts import Rollout

FORMAT_VERSION = 3  # earlier ones lack only fields of a rollout that have defaults


def default_folder(settings: dict[str, Any]) -> Path:
    """The same settings give the same folder, which is how a repeated command resumes."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    name = re.sub(
        r"[^\w.-]+", "-", f"{Path(settings['task']).name}--{Path(settings['model']).name}"
    )
    folder = Path("outputs", "evals", f"{name}--{digest}")
    # The digest is another if the task has gained an argument since.
    begun = sorted(folder.parent.glob(f"{name}--*/evaluation.json"))
    return next((f.parent for f in begun if not SavedEvaluation(f).differences(settings)), folder)


def _same(stored: Any, given: Any) -> bool:
    """A task may have gained arguments since. If they change its data, so does its hash."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.items() <= given.items()
    return bool(stored == given)


class SavedEvaluation:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.parent if folder.is_file() else folder
        record = read_versioned(self.folder / "evaluation.json", FORMAT_VERSION)
        self.settings: dict[str, Any] = record["settings"]
        self._journal = Journal(self.folder / "rollouts.jsonl")

    @classmethod
    def begin(cls, folder: Path, settings: dict[str, Any]) -> "SavedEvaluation":
        """Start an evaluation in `folder`, or continue the one that is there."""
        if not (folder / "evaluation.json").exists():
            record = {"format_version": FORMAT_VERSION, "settings": settings}
            write_json(folder / "evaluation.json", record)
        saved = cls(folder)
        if changed := saved.differences(settings):
            raise InputError(
                f"{folder} holds an evaluation with another {', '.join(changed)}. "
                "Choose another --output-dir."
            )
        return saved

    def differences(self, settings: dict[str, Any]) -> list[str]:
        names = dict.fromkeys([*settings, *self.settings])
        return [name for name in names if not _same(self.settings.get(name), settings.get(name))]

    def rollouts(self) -> list[Rollout]:
        try:
            return [Rollout(**record) for record in self._journal.read()]
        except TypeError as error:
            raise InputError(f"{self._journal.path}: not a rollout ({error}).") from None

    def add(self, rollout: Rollout) -> None:
        self._journal.append(asdict(rollout))
