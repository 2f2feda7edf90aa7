"""From any name of an environment, or from an environment itself, to a game."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium

from guessgym.adapters.plain import plain_game
from guessgym.adapters.reasoning import reasoning_task
from guessgym.adapters.tasks import task_game
from guessgym.adapters.verifiers import foreign_game
from guessgym.env import GuessEnv
from guessgym.errors import InputError, unknown
from guessgym.game import Game
from guessgym.importing import attribute_of, import_file, import_module
from guessgym.jobs.game import JOB, open_job
from guessgym.origin import Arguments
from guessgym.pool import EnvPool
from guessgym.registry import find_task, gymnasium_id, installed_id, load_task
from guessgym.task import Task
from guessgym.types import Env

ArgumentsBySplit = Mapping[str, Arguments]


def open_game(name: str, arguments: Arguments, eval_arguments: Arguments | None = None) -> Game:
    """Open the game that `name` stands for. docs/environments.md lists the kinds of names.

    In evaluation, `eval_arguments` win over `arguments`.
    """
    if name == JOB:
        _check_arguments(name, open_job, arguments)
        return open_job(**arguments)

    eval_arguments = dict(eval_arguments or {})
    by_split = {"train": dict(arguments), "eval": {**arguments, **eval_arguments}}
    game = _open(name, by_split)
    if eval_arguments and game.task:
        raise InputError(f"{name} has an eval split of its own, so it takes no eval arguments.")
    return _with_origin(game, name=name, eval_arguments=eval_arguments)


def game_of(env: object) -> Game:
    """Return the game of an object: a `Task`, or a Gymnasium env with any wrappers."""
    if isinstance(env, Task):
        return _with_origin(task_game(env), name=_name_of_class(type(env)))
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"Expected a Task or a Gymnasium env, not {type(env).__name__}.")

    inner = env.unwrapped
    game: Game
    if isinstance(inner, GuessEnv):
        game = task_game(inner.task, wrapped=env)
    else:
        game = plain_game(EnvPool(lambda split: _copied(env)))
    name = inner.spec.id if inner.spec else _name_of_class(type(game.task or inner))
    return _with_origin(game, name=name)


def _open(name: str, by_split: ArgumentsBySplit) -> Game:
    """Open a game by the kind of its name."""
    arguments = by_split["train"]
    library, _, name_in_library = name.partition("/")
    place, _, attribute = name.rpartition(":")

    if place.endswith(".py"):
        file = Path(place).expanduser().resolve()
        make = attribute_of(import_file(file), attribute, place)
        return _with_origin(_made_by(make, name, by_split), source=file)
    if name.endswith(".py"):
        raise InputError(f"{name}: name the class or function too, as in {name}:Game.")

    if library == "verifiers" and name_in_library:
        game = foreign_game(name_in_library, by_split)
        return _with_origin(game, arguments=arguments, foreign=True)
    if library == "reasoning-gym" and name_in_library:
        task = reasoning_task(name_in_library, dict(arguments))
        with_size = {"size": task.config.size, **arguments}  # So a run reopens the same draw.
        return _with_origin(task_game(task), arguments=with_size, foreign=True)

    if find_task(name):
        return task_game(load_task(name, arguments))
    if place:
        return _from_module(place, attribute, by_split)
    if name in gymnasium.registry:
        return _made_by(_registered(name), name, by_split)
    return task_game(load_task(gymnasium_id(name), arguments))  # This raises, with a suggestion.


def _from_module(module_name: str, attribute: str, by_split: ArgumentsBySplit) -> Game:
    """Open `module:attribute`, which is an id that the module registers, or something in it."""
    module = import_module(module_name)
    if attribute in gymnasium.registry:
        make = _registered(attribute)
    else:
        make = attribute_of(module, attribute, module_name)
    game = _made_by(make, f"{module_name}:{attribute}", by_split)
    return _with_origin(game, source=Path(module.__file__) if module.__file__ else None)


def _made_by(make: Callable[..., Any], name: str, by_split: ArgumentsBySplit) -> Game:
    """Open the game of a class or a function, which returns a task or an env."""
    for arguments in by_split.values():
        _check_arguments(name, make, arguments)
    first = make(**by_split["train"])
    is_plain_env = isinstance(first, gymnasium.Env) and not isinstance(first.unwrapped, GuessEnv)
    if not is_plain_env:
        return _with_origin(game_of(first), arguments=by_split["train"])

    second = make(**by_split["eval"])
    splits_are_alike = by_split["train"] == by_split["eval"]
    if second.unwrapped is first.unwrapped:  # The function returns the same env every time.
        envs = EnvPool(lambda split: _copied(make(**by_split[split])), splits_are_alike)
    else:
        envs = EnvPool(lambda split: make(**by_split[split]), splits_are_alike)
        envs.add("train", first)
        envs.add("eval", second)
    game = plain_game(envs)
    return _with_origin(game, arguments=by_split["train"], default_arguments=_defaults_of(make))


def _with_origin(game: Game, **known: Any) -> Game:
    return replace(game, origin=replace(game.origin, **known))


def _name_of_class(kind: type) -> str:
    return installed_id(kind) or kind.__name__


def _defaults_of(make: Callable[..., Any]) -> dict[str, Any]:
    """Return the default arguments that are plain values."""
    return {
        parameter.name: parameter.default
        for parameter in inspect.signature(make).parameters.values()
        if isinstance(parameter.default, str | int | float)
    }


def _registered(env_id: str) -> Callable[..., Env]:
    """Return a function that makes the env with this Gymnasium id."""

    def make(**arguments: Any) -> Env:
        try:
            return gymnasium.make(env_id, disable_env_checker=True, **arguments)
        except (TypeError, gymnasium.error.Error) as error:
            raise InputError(f"{env_id}: {error}") from None

    return make


def _check_arguments(name: str, make: Callable[..., Any], arguments: Arguments) -> None:
    """Refuse arguments with which `make` cannot be called."""
    signature = inspect.signature(make)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        unknown_names = sorted(arguments.keys() - signature.parameters.keys())
        if unknown_names:
            raise unknown("argument", unknown_names[0], signature.parameters) from None
        raise InputError(f"{name}: {error}.") from None


def _copied(env: Env) -> Env:
    try:
        return copy.deepcopy(env)
    except TypeError as error:
        raise InputError(
            f"Episodes run side by side, and this env cannot be copied ({error}). "
            "Name a function that makes it, as in my_game.py:make."
        ) from None
