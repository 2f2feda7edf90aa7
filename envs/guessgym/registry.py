"""Finding tasks by id, through the `guessgym.tasks` entry-point group."""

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
    return {entry.name: entry for entry in entry_points(group="guessgym.tasks")}


def register_environments() -> None:
    for name in installed_tasks():
        if name not in gymnasium.registry:
            gymnasium.register(
                name,
                entry_point="guessgym.env:GuessEnv",
                vector_entry_point="guessgym.env:make_vector_env",
                kwargs={"task": name},
            )


def find_task(task_id: str) -> str | None:
    """The Gymnasium id of a task given by either of its ids."""
    name = task_id.removeprefix("guessgym:")
    tasks = installed_tasks()
    if name in tasks:
        return name
    return next((e.name for e in tasks.values() if e.module == name.replace("-", "_")), None)


def installed_id(kind: type) -> str | None:
    named = (entry for entry in installed_tasks().values() if entry.attr == kind.__name__)
    return next((entry.name for entry in named if entry.load() is kind), None)


def gymnasium_id(task_id: str) -> str:
    if found := find_task(task_id):
        return found
    tasks = installed_tasks()
    raise unknown("task", task_id, [*tasks, *(entry.module for entry in tasks.values())])


def task_class(task_id: str) -> type[Task[Any]]:
    loaded: type[Task[Any]] = installed_tasks()[gymnasium_id(task_id)].load()
    return loaded


def load_task(task_id: str, arguments: Mapping[str, Any]) -> Task[Any]:
    """The task with `arguments` over the defaults that this id brings."""
    cls = task_class(task_id)
    defaults = cls.gymnasium_defaults if task_id.endswith(gymnasium_id(task_id)) else {}
    return cls(**{**defaults, **arguments})


def parse_task_arguments(written: str | Mapping[str, Any] | None, flag: str) -> dict[str, Any]:
    """Task arguments as a command's `flag` gave them."""
    try:
        arguments = json.loads(written or "{}") if isinstance(written, str | None) else written
    except json.JSONDecodeError as error:
        raise InputError(f"{flag} is not valid JSON ({error}): {written}") from None
    except RecursionError:
        raise InputError(f"{flag} is nested too deeply.") from None
    if not isinstance(arguments, Mapping):
        raise InputError(f"""{flag} must be a JSON object, such as '{{"seed": 1}}'.""")
    return dict(arguments)
