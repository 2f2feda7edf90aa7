"""From any name of an environment, or an environment itself, to a game."""

import copy
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium

from guessgym.adapters.plain import PlainGame
from guessgym.adapters.reasoning import reasoning_task
from guessgym.adapters.tasks import TaskGame
from guessgym.adapters.verifiers import foreign_game
from guessgym.env import GuessEnv
from guessgym.errors import InputError, unknown
from guessgym.game import Game
from guessgym.importing import attribute_of, import_file, import_module
from guessgym.jobs.game import JOB, open_job
from guessgym.registry import find_task, gymnasium_id, installed_id, load_task
from guessgym.task import Task

Arguments = Mapping[str, Any]


def open_game(name: str, arguments: Arguments, eval_arguments: Arguments | None = None) -> Game:
    """docs/environments.md lists the names. `eval_arguments` go over `arguments` for eval."""
    if name == JOB:
        _check_arguments(name, open_job, arguments)
        return open_job(**arguments)
    for_split = {"train": dict(arguments), "eval": {**arguments, **(eval_arguments or {})}}
    kind, _, rest = name.partition("/")
    place, _, attribute = name.rpartition(":")
    source = None
    if place.endswith(".py"):
        source = Path(place).expanduser().resolve()
        game = _made(name, attribute_of(import_file(source), attribute, place), for_split)
    elif name.endswith(".py"):
        raise InputError(f"{name}: name the class or function too, as in {name}:Game.")
    elif kind == "verifiers" and rest:
        game = foreign_game(rest, for_split)
    elif kind == "reasoning-gym" and rest:
        game = TaskGame(task := reasoning_task(rest, dict(arguments)))
        arguments = {"size": task.config.size, **arguments}  # so that a run reopens the same draw
    elif find_task(name):
        game = TaskGame(load_task(name, arguments))
    else:
        module = import_module(place) if place else None
        if attribute in gymnasium.registry:
            game = _made(name, _registered(attribute), for_split)
        elif module:
            game = _made(name, attribute_of(module, attribute, place), for_split)
        else:
            game = TaskGame(load_task(gymnasium_id(name), arguments))  # raises, with a suggestion
        source = Path(module.__file__) if module and module.__file__ else None
    if eval_arguments and game.task:
        raise InputError(f"{name} has an eval split of its own, so it takes no eval arguments.")
    game.name, game.source = name, source
    game.foreign = kind in ("verifiers", "reasoning-gym") and not source
    game.eval_arguments = dict(eval_arguments or {})
    if not find_task(name):  # else they include the defaults that its id brought
        game.arguments = dict(arguments)
    return game


def game_of(env: Any) -> Game:
    """A game from an object: a `Task`, or a Gymnasium env with any wrappers."""
    if isinstance(env, Task):
        game: Game = TaskGame(env)
    elif not isinstance(env, gymnasium.Env):
        raise InputError(f"Expected a Task or a Gymnasium env, not {type(env).__name__}.")
    elif isinstance(env.unwrapped, GuessEnv):
        game = TaskGame(env.unwrapped.task, env)
    else:
        game = PlainGame(lambda split: _copied(env))
    spec = getattr(getattr(env, "unwrapped", None), "spec", None)
    kind = type(game.task or env.unwrapped)
    game.name = spec.id if spec else installed_id(kind) or kind.__name__
    return game


def _made(name: str, make: Callable[..., Any], for_split: Mapping[str, Arguments]) -> Game:
    for arguments in for_split.values():
        _check_arguments(name, make, arguments)
    first = make(**for_split["train"])
    if not isinstance(first, gymnasium.Env) or isinstance(first.unwrapped, GuessEnv):
        return game_of(first)

    def another(split: str) -> Any:
        env = make(**for_split[split])
        return _copied(env) if env.unwrapped is first.unwrapped else env

    game = PlainGame(another, for_split["train"] == for_split["eval"], first)
    known = inspect.signature(make).parameters.values()
    game.default_arguments = {
        p.name: p.default for p in known if isinstance(p.default, str | int | float)
    }
    return game


def _registered(env_id: str) -> Callable[..., Any]:
    def make(**arguments: Any) -> Any:
        try:
            return gymnasium.make(env_id, disable_env_checker=True, **arguments)
        except (TypeError, gymnasium.error.Error) as error:
            raise InputError(f"{env_id}: {error}") from None

    return make


def _check_arguments(name: str, make: Callable[..., Any], arguments: Arguments) -> None:
    signature = inspect.signature(make)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        for argument in arguments.keys() - signature.parameters.keys():
            raise unknown("argument", argument, signature.parameters) from None
        raise InputError(f"{name}: {error}.") from None


def _copied(env: Any) -> Any:
    try:
        return copy.deepcopy(env)
    except TypeError as error:
        raise InputError(
            f"Episodes run side by side, and this env cannot be copied ({error}). "
            "Name a function that makes it, as in my_game.py:make."
        ) from None
