"""Find tasks by their ids, through the `guessgym.tasks` entry-point group.

A task has two ids. Gymnasium's is the entry point's name, and verifiers' is its module's name.
"""

import json
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import gymnasium

from guessgym.errors import InputError, unknown
from guessgym.task import Task


@cache
def installed_tasks() -> dict[str, EntryPoint]:
    """Return the entry point of each task, by its Gymnasium id."""
    return {entry.name: entry for entry in entry_points(group="guessgym.tasks")}


def register_environments() -> None:
    """Register each task with Gymnasium, without importing it."""
    for name in installed_tasks():
        if name not in gymnasium.registry:
            gymnasium.register(
                name,
                entry_point="guessgym.env:GuessEnv",
                vector_entry_point="guessgym.env:make_vector_env",
                kwargs={"task": name},
            )


def find_task(task_id: str) -> str | None:
    """Return the Gymnasium id of the task that has either id, or None if there is none."""
    name = task_id.removeprefix("guessgym:")
    tasks = installed_tasks()
    if name in tasks:
        return name
    module = name.replace("-", "_")
    for entry in tasks.values():
        if entry.module == module:
            return entry.name
    return None


def installed_id(kind: type) -> str | None:
    """Return the Gymnasium id of a task's class, or None if it is not installed as a task."""
    for entry in installed_tasks().values():
        # The name is compared first, so that no other task is imported.
        if entry.attr == kind.__name__ and entry.load() is kind:
            return entry.name
    return None


def gymnasium_id(task_id: str) -> str:
    """Return the Gymnasium id of a task, or refuse an unknown one with a suggestion."""
    found = find_task(task_id)
    if found is None:
        tasks = installed_tasks()
        modules = [entry.module for entry in tasks.values()]
        raise unknown("task", task_id, [*tasks, *modules])
    return found


def task_class(task_id: str) -> type[Task[Any]]:
    """Import and return the class of a task."""
    loaded: type[Task[Any]] = installed_tasks()[gymnasium_id(task_id)].load()
    return loaded


def load_task(task_id: str, arguments: Mapping[str, Any]) -> Task[Any]:
    """Make a task. `arguments` win over the defaults, which may depend on the id that is used."""
    kind = task_class(task_id)
    is_gymnasium_id = task_id.endswith(gymnasium_id(task_id))
    defaults = kind.gymnasium_defaults if is_gymnasium_id else {}
    return kind(**{**defaults, **arguments})


def parse_task_arguments(written: str | Mapping[str, Any] | None, flag: str) -> dict[str, Any]:
    """Return the task arguments that a command's `flag` gave."""
    arguments: object = written
    if written is None or isinstance(written, str):
        arguments = _parse_json(written or "{}", flag)
    if not isinstance(arguments, Mapping):
        raise InputError(f"""{flag} must be a JSON object, such as '{{"seed": 1}}'.""")
    return dict(arguments)


def _parse_json(text: str, flag: str) -> object:
    """Parse the text. An error says where it breaks, and quotes nothing, as it may hold a key."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{flag} is not valid JSON. It breaks at character {error.pos + 1} of {len(text)}: "
            f"{error.msg.removesuffix(' at').removesuffix(' starting')}."
        ) from None
    except RecursionError:
        raise InputError(f"{flag} is nested too deeply.") from None
