"""A saved evaluation: `evaluation.json` with its settings, and `rollouts.jsonl`.

Secrets are masked in the settings before these are stored, compared or hashed.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from guessgym.errors import InputError
from guessgym.files import Journal, read_versioned, write_json
from guessgym.hashes import digest
from guessgym.rollouts import Rollout
from guessgym.secrets import masked

FORMAT_VERSION = 3  # Earlier ones lack only fields of a rollout that have defaults.
_SETTINGS_FILE = "evaluation.json"


def default_folder(settings: Mapping[str, Any]) -> Path:
    """Return the same folder for the same settings, which is how a repeated command resumes."""
    settings = masked(settings)
    task = Path(settings["task"]).name
    model = Path(settings["model"]).name
    name = re.sub(r"[^\w.-]+", "-", f"{task}--{model}")
    parent = Path("outputs", "evals")

    # An evaluation that was begun has another digest if its task has gained an argument since.
    for file in sorted(parent.glob(f"{name}--*/{_SETTINGS_FILE}")):
        if not SavedEvaluation(file).differences(settings):
            return file.parent
    return parent / f"{name}--{digest(settings)[:8]}"


class SavedEvaluation:
    """The folder of an evaluation, to which each rollout is added as soon as it is scored."""

    def __init__(self, folder: Path) -> None:
        """Open the evaluation in `folder`, which may also be named by one of its files."""
        self.folder = folder.parent if folder.is_file() else folder
        record = read_versioned(self.folder / _SETTINGS_FILE, FORMAT_VERSION)
        self.settings: dict[str, Any] = masked(record["settings"])
        self._journal = Journal(self.folder / "rollouts.jsonl")

    @classmethod
    def begin(cls, folder: Path, settings: Mapping[str, Any]) -> Self:
        """Start an evaluation in `folder`, or continue the one that is there."""
        file = folder / _SETTINGS_FILE
        if not file.exists():
            write_json(file, {"format_version": FORMAT_VERSION, "settings": masked(settings)})
        saved = cls(folder)
        changed = saved.differences(settings)
        if changed:
            raise InputError(
                f"{folder} holds an evaluation with another {', '.join(changed)}. "
                "Choose another --output-dir."
            )
        return saved

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        """Return the names of the settings that keep this evaluation from being continued."""
        given = masked(settings)
        names = dict.fromkeys([*given, *self.settings])
        return [name for name in names if not _agree(self.settings.get(name), given.get(name))]

    def rollouts(self) -> list[Rollout]:
        """Return the rollouts that have been saved."""
        try:
            return [Rollout(**record) for record in self._journal.read()]
        except TypeError as error:
            raise InputError(f"{self._journal.path}: not a rollout ({error}).") from None

    def add(self, rollout: Rollout) -> None:
        """Save one more rollout."""
        self._journal.append(asdict(rollout))


def _agree(stored: object, given: object) -> bool:
    """Say whether a setting is unchanged.

    A task may have gained arguments since. If they change its data, its hash differs too.
    """
    if isinstance(stored, dict) and isinstance(given, dict):
        return stored.items() <= given.items()
    return stored == given
