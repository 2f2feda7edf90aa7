"""Plain functions as a model's tools: their schemas, and running its calls."""

import inspect
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple, get_type_hints

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from guessgym.background import awaited, in_background, is_async
from guessgym.calls import Message, arguments_of, as_text
from guessgym.errors import InputError

_SLOW_SECONDS = 0.01
_MOST_AT_ONCE = 64
_QUOTED = 200  # characters of a broken call
_SECTION = re.compile(r"^\s*(Args|Returns|Raises|Examples?):\s*$", re.MULTILINE)
_ARGUMENT = re.compile(
    r"^\s*(\w+)(?: \(.*?\))?:(.*(?:\n(?!\s*\w+(?: \(.*?\))?:).*)*)", re.MULTILINE
)


class Outcome(NamedTuple):
    content: str
    failed: bool = False
    malformed: bool = False


class Toolbox:
    """A tool runs on the caller's thread, as its connections may demand, until it proves slow."""

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._functions = {getattr(each, "__name__", ""): each for each in functions}
        if len(self._functions) < len(functions):
            raise InputError("Two tools have the same name.")
        self._types = {name: _parameter_types(each) for name, each in self._functions.items()}
        self.schemas = [_schema(each, self._types[name]) for name, each in self._functions.items()]
        self._slow, self._bound_to_thread = set[str](), set[str]()

    def begin(self, call: Message) -> Callable[[], Outcome]:
        """Returns what waits for the call's outcome."""
        name = call["function"]["name"]
        try:
            arguments = self._checked(name, call)
        except InputError as error:
            refusal = Outcome(f"Error: {error}", True, True)
            return lambda: refusal
        function = self._functions[name]
        if is_async(function):
            running = in_background(awaited(function, arguments))
            return cache(lambda: _outcome(running.result))
        if name in self._slow - self._bound_to_thread:
            running = _threads().submit(function, **arguments)
            return cache(lambda: self._from_thread(name, arguments, running))
        started, outcome = time.monotonic(), _outcome(lambda: function(**arguments))
        if time.monotonic() - started > _SLOW_SECONDS:
            self._slow.add(name)
        return lambda: outcome

    def _from_thread(self, name: str, arguments: dict[str, Any], running: Future[Any]) -> Outcome:
        if "thread" not in str(running.exception() or ""):  # as SQLite and signals complain
            return _outcome(running.result)
        self._bound_to_thread.add(name)
        return _outcome(lambda: self._functions[name](**arguments))

    def _checked(self, name: str, call: Message) -> dict[str, Any]:
        if (arguments := arguments_of(call)) is None:
            raise InputError(f"the call is malformed ({call['function']['arguments'][:_QUOTED]})")
        if name not in self._functions:
            raise InputError(f"there is no tool {name}, only {', '.join(self._functions)}")
        try:
            inspect.signature(self._functions[name]).bind(**arguments)
        except TypeError as error:
            raise InputError(f"{name}: {error}") from None
        for key in arguments.keys() & self._types[name].keys():
            try:
                arguments[key] = self._types[name][key].validate_python(arguments[key])
            except ValidationError as error:
                raise InputError(f"{name}, {key}: {error.errors()[0]['msg']}") from None
        return arguments


def _outcome(result: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(as_text(result()))
    except Exception as error:  # the model is told, and may try again
        return Outcome(f"Error: {type(error).__name__}: {error}", True)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_AT_ONCE)


def _parameter_types(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    if not inspect.isroutine(function) or not function.__name__.isidentifier():
        raise InputError(f"A tool must be a function with a name, not {function!r}.")
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    try:
        hints = get_type_hints(function)
        for name in (name for name in names if name not in hints):
            raise InputError(f"The tool {function.__name__} needs a type hint for {name!r}.")
        return {name: TypeAdapter(hints[name]) for name in names}
    except (NameError, PydanticUserError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"The tool {function.__name__} has a type that JSON cannot give: {cause}"
        ) from None


def _schema(function: Callable[..., Any], types: dict[str, TypeAdapter[Any]]) -> dict[str, Any]:
    name, (summary, *sections) = function.__name__, _SECTION.split(inspect.getdoc(function) or "")
    if not summary.strip():
        raise InputError(f"The tool {name} needs a docstring that says what it does.")
    described = dict(
        _ARGUMENT.findall(dict(zip(sections[::2], sections[1::2], strict=True)).get("Args", ""))
    )
    for missing in (each for each in types if each not in described):
        raise InputError(f"The docstring of the tool {name} must describe {missing!r} under Args:.")
    given = inspect.signature(function).parameters
    parameters = {
        "type": "object",
        "properties": {
            n: t.json_schema() | {"description": " ".join(described[n].split())}
            for n, t in types.items()
        },
        "required": [n for n in types if given[n].default is inspect.Parameter.empty],
    }
    return {
        "type": "function",
        "function": {"name": name, "description": summary.strip(), "parameters": parameters},
    }
