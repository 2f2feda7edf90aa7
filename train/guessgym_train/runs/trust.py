"""A run may name code to import. That is done only for the user's own runs, or with --trust.

Nothing inside a run folder can show whose it is, since a sender can write anything there. So each
user keeps a list of the runs that they made or trusted. It goes by a run's content, so a run may
be moved, and one that is edited is a stranger again.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from guessgym.errors import InputError, first_few
from guessgym.hashes import digest
from guessgym.jobs.game import JOB
from guessgym.registry import find_task
from guessgym_train.runs import migrations
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.record import RunRecord

# For each argument of a job that may name code, the entries that are known not to.
_WITHOUT_CODE = {
    "reward": re.compile(r"exact|json|calls|sql:.*"),
    "tools": re.compile(r"[^:]*\.json"),
    "schema": re.compile(r"[^:]*\.json"),
}
_ENV_WITHOUT_CODE = re.compile(r"[\w.-]+|reasoning-gym/\w+")
_EXAMPLE = re.compile(r"(guessgym_examples\.\w+):(\w+)")


def remember(record: RunRecord) -> None:
    """Put the run on the user's list. With no place to keep one, --trust is needed each time."""
    with suppress(OSError):
        entry = _entry(record)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.touch()


def is_trusted(record: RunRecord) -> bool:
    """Return whether the user made this run, or has passed --trust for it."""
    return _entry(record).exists()


def require_consent(folder: RunFolder, trust: bool, replaced: Collection[str] = ()) -> None:
    """Refuse a stranger's run that names code. `replaced` are the settings that the user gave."""
    record = folder.read_run()
    if trust:
        remember(record)
    if trust or is_trusted(record):
        return
    names = [
        name
        for name in _code_named(record, replaced)
        if not _is_an_example(name) and not migrations.is_users_own_code(name, record, folder.path)
    ]
    if names:
        raise InputError(
            f"{folder.path} is not a run that you made here, and opening it would run "
            f"{first_few(names)}. If you trust that code, pass --trust."
        )


def _code_named(record: RunRecord, replaced: Collection[str]) -> list[str]:
    """Return all that opening or resuming the run would import or start."""
    names = []
    is_installed = find_task(record.env_id) or _ENV_WITHOUT_CODE.fullmatch(record.env_id)
    if not is_installed and "env_id" not in replaced:
        names.append(record.env_id)

    settings = record.settings.model_dump()
    if record.env_id != JOB and not settings.get("dataset"):
        return names
    for argument, harmless in _WITHOUT_CODE.items():
        if argument in replaced:
            continue
        for written in (record.arguments.get(argument), settings.get(argument)):
            entries = [entry.strip() for entry in str(written or "").split(",")]
            names += [entry for entry in entries if entry and not harmless.fullmatch(entry)]
    return list(dict.fromkeys(names))


def _is_an_example(name: str) -> bool:
    """Return whether it is defined in one of our own examples, and not just imported there."""
    found = _EXAMPLE.fullmatch(name)
    if not found:
        return False
    module, attribute = found.groups()
    try:
        return bool(getattr(import_module(module), attribute).__module__ == module)
    except (ImportError, AttributeError):
        return False


def _entry(record: RunRecord) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "guessgym" / "trusted_runs" / digest(record.model_dump(mode="json"))
