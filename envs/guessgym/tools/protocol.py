"""What every kind of tool offers to the toolbox."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from guessgym.types import ToolSchema

Work = Callable[[], object]  # runs one call, and returns its result or an awaitable of that


class MalformedCall(Exception):
    """The model's call names no tool, or its arguments do not fit. The model is told."""


class ToolsUnavailable(Exception):
    """No call can succeed any more, so the run must stop, and not blame the model."""


class Tool(Protocol):
    """One thing that a model can call."""

    @property
    def schema(self) -> ToolSchema:
        """The tool as the model is shown it."""

    @property
    def needs_calling_thread(self) -> bool:
        """Whether it would fail on a thread of its own."""

    def prepare(self, arguments: dict[str, Any]) -> Work:
        """Return the work that makes the call, or raise `MalformedCall`. Nothing is run yet."""


class EpisodeTools(NamedTuple):
    """What a source gives to one episode."""

    tools: Sequence[Tool]
    environment: object = None  # the instance that holds the episode's state, if there is one
    observation: str = ""  # text to add to the prompt


@runtime_checkable
class ToolSource(Protocol):
    """One of the things that `--tools` names."""

    @property
    def schemas(self) -> Sequence[ToolSchema]:
        """The tools that every episode gets."""

    def start_episode(self, row: Mapping[str, object]) -> EpisodeTools:
        """Return the tools for an episode on this row of the job."""

    def close(self) -> None:
        """Release what the source holds. It may be used again afterwards."""


class StatelessSource:
    """A source that gives all episodes the same tools."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self.schemas = [tool.schema for tool in tools]

    def start_episode(self, row: Mapping[str, object]) -> EpisodeTools:
        """Return the tools, whatever the row."""
        return EpisodeTools(self._tools)

    def close(self) -> None:
        """Do nothing, since nothing is held."""


def tool_schema(name: str, description: str, parameters: Mapping[str, Any]) -> ToolSchema:
    """Put a tool into OpenAI's form. The description becomes one line, for lists of tools."""
    one_line = " ".join(description.split())
    function = {"name": name, "description": one_line, "parameters": dict(parameters)}
    return {"type": "function", "function": function}


def name_of(schema: ToolSchema) -> str:
    """Return the name of the tool that a schema describes."""
    return str(schema["function"]["name"])
