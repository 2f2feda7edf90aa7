"""Offer a task to verifiers 0.3, as `load_environment`, and to 0.4, as a taskset.

verifiers is optional and slow to import, so it is imported only when either is asked for.
"""

from collections.abc import Callable
from typing import Any

V1_NAMES = ("Taskset", "Harness", "Env")


def exports(module: str) -> tuple[Callable[..., Any], Callable[[str], type]]:
    """Return the `load_environment` and the `__getattr__` of the task package called `module`."""

    def load_environment(**arguments: Any) -> Any:
        """Return the task as an environment of verifiers 0.3."""
        from guessgym.adapters.verifiers.out_legacy import legacy_env

        return legacy_env(module, arguments)

    def lazy_class(name: str) -> type:
        """Return one of the classes that verifiers 0.4 looks for in a package."""
        if name not in V1_NAMES:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        from guessgym.adapters.verifiers import harness, out_v1

        if name == "Harness":
            return harness.ChatHarness
        if name == "Env":
            return out_v1.LocalEnv
        return out_v1.taskset_class(module)

    return load_environment, lazy_class
