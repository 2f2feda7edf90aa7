"""Tools with state: a class in the form of TRL's `environment_factory`."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from guessgym.background import in_background
from guessgym.errors import InputError
from guessgym.exits import exit_as_error
from guessgym.signatures import accepted_by, required_names
from guessgym.tools.functions import FunctionTool
from guessgym.tools.protocol import EpisodeTools

_NOT_TOOLS = ("reset", "get_reward")


class ClassTools:
    """Each episode gets a new instance, which `reset` starts. Its public methods are the tools."""

    def __init__(self, environment_class: type) -> None:
        self.name = environment_class.__name__
        self.has_reward = hasattr(environment_class, "get_reward")
        self._class = environment_class
        if not callable(getattr(environment_class, "reset", None)):
            raise InputError(f"The class {self.name} needs a method reset(self, **row).")
        if required_names(environment_class):
            raise InputError(
                f"The class {self.name} must be made with no arguments. "
                "A row's columns go to its method reset."
            )
        probe = self._new_instance()
        self.needed_columns = [name for name in required_names(probe.reset) if name != "prompt"]
        methods = inspect.getmembers(environment_class, inspect.isfunction)
        names = [name for name, _ in methods if name not in _NOT_TOOLS and name[0] != "_"]
        if not names:
            raise InputError(f"The class {self.name} has no public method to serve as a tool.")
        self.tool_names = names
        self._tools = [FunctionTool(getattr(probe, name)) for name in names]
        self.schemas = [tool.schema for tool in self._tools]

    def start_episode(self, row: Mapping[str, object]) -> EpisodeTools:
        """Make an instance and reset it. Text that `reset` returns is added to the prompt."""
        for column in self.needed_columns:
            if column not in row:
                raise InputError(f"{self.name}.reset needs the column {column!r}.")
        instance = self._new_instance()
        columns = copy.deepcopy(accepted_by(instance.reset, row))  # it may keep and change them
        with exit_as_error(f"{self.name}.reset"):
            observation = _finished(instance.reset(**columns))
        if not isinstance(observation, str | None):
            raise InputError(f"{self.name}.reset must return text or None: {observation!r:.80}")
        tools = [tool.on_instance(instance) for tool in self._tools]
        return EpisodeTools(tools, instance, observation or "")

    def close(self) -> None:
        """Do nothing, since instances belong to their episodes."""

    def _new_instance(self) -> Any:
        with exit_as_error(f"The class {self.name}"):
            return self._class()


def _finished(result: object) -> object:
    """Return a method's result, and wait for it if the method is async."""
    return in_background(result).result() if inspect.isawaitable(result) else result
