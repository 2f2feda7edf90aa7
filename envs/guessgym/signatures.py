"""Calling a user's function with those of the offered keywords that it takes."""

import inspect
from collections.abc import Callable, Mapping


def required_names(function: Callable[..., object]) -> list[str]:
    """Return the parameters that the function cannot be called without."""
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and parameter.default is parameter.empty
    ]


def accepted_by(
    function: Callable[..., object], offered: Mapping[str, object]
) -> dict[str, object]:
    """Return the offered keywords that the function names, or all if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(offered)
    return {name: value for name, value in offered.items() if name in parameters}
