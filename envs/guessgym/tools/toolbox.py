"""A job's tools, and the session in which one episode's calls are run."""

import inspect
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextvars import Context, copy_context
from functools import partial
from itertools import takewhile
from typing import NamedTuple, TypeVar

from guessgym.background import in_background, on_own_thread
from guessgym.calls import Message, arguments_of
from guessgym.errors import InputError, warn
from guessgym.exits import exit_as_error
from guessgym.tools.classes import ClassTools
from guessgym.tools.functions import FunctionTool
from guessgym.tools.protocol import (
    MalformedCall,
    StatelessSource,
    Tool,
    ToolSource,
    ToolsUnavailable,
    Work,
    name_of,
)
from guessgym.tools.results import result_text
from guessgym.tools.schemas import SchemaTool
from guessgym.tools.threads import TimedOut, interrupted_after
from guessgym.types import ToolSchema

T = TypeVar("T")
GivenTool = Callable[..., object] | ToolSchema | ToolSource  # the callable may be a class

TOOL_TIMEOUT = 60.0  # seconds
MAX_RESULT_CHARS = 100_000
_MAX_ERROR_CHARS = 2_000
_QUOTED_CHARS = 200  # of a broken call

# Tools that need the calling thread may share a connection, so a server's threads take turns.
_CALLING_THREADS_TURN = threading.RLock()


class Outcome(NamedTuple):
    """How a call ended."""

    content: str  # what the model is told
    failed: bool = False
    malformed: bool = False  # it failed because of how it was written, and was not run


class Toolbox:
    """The tools of a job. All that changes is in its sessions, so threads may share it."""

    def __init__(self, tools: Sequence[GivenTool], timeout: float = TOOL_TIMEOUT) -> None:
        """Take functions, a class, schemas or other sources. `timeout` is for one call."""
        if not (isinstance(timeout, int | float) and 0 < timeout <= threading.TIMEOUT_MAX):
            raise InputError(f"--tool_timeout must be a number of seconds above 0, not {timeout}.")
        self._timeout = timeout
        self._sources = [_source_of(tool) for tool in tools]
        self.schemas = [schema for source in self._sources for schema in source.schemas]
        names = [name_of(schema) for schema in self.schemas]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"Two tools have the same name, {name}.")

        classes = [source for source in self._sources if isinstance(source, ClassTools)]
        if len(classes) > 1:
            raise InputError("An episode has one instance, so the tools may include one class.")
        self.environment_class = classes[0] if classes else None

        is_bare_schema = [isinstance(tool, dict) for tool in tools]
        if any(is_bare_schema) and not all(is_bare_schema):
            raise InputError("Schemas cannot be run, so they cannot be mixed with tools that can.")
        self.can_run = not any(is_bare_schema)

    @property
    def has_code(self) -> bool:
        """Return whether there are tools, and they can be run."""
        return self.can_run and bool(self.schemas)

    def start_episode(
        self, row: Mapping[str, object], own_tools: Sequence[ToolSchema] = ()
    ) -> "Session":
        """Return the session for an episode on this row of the job.

        A row's `own_tools` replace the job's. Each is run by the job's tool of that name, if any.
        """
        if not own_tools:
            return Session(self._sources, row, self._timeout)
        session = Session(self._sources if self.can_run else [], row, self._timeout)
        session.offer_only(own_tools)
        return session

    def close(self) -> None:
        """Stop any servers. The next episode starts them again."""
        for source in self._sources:
            source.close()


class Session:
    """One episode's tools. Its calls run once each and in order, and share context variables."""

    def __init__(
        self, sources: Sequence[ToolSource], row: Mapping[str, object], timeout: float
    ) -> None:
        self._timeout = timeout
        self._context = copy_context()
        self._tools: dict[str, Tool] = {}
        self.environment: object = None  # the episode's instance, if the tools are a class
        self.observation = ""  # text to add to the prompt
        for source in sources:
            given = self._context.run(source.start_episode, row)
            self._tools |= {name_of(tool.schema): tool for tool in given.tools}
            self.observation += given.observation
            if given.environment is not None:
                self.environment = given.environment

    def offer_only(self, schemas: Sequence[ToolSchema]) -> None:
        """Keep the tools that have these names, and take the other schemas as they are."""
        self._tools = {
            name_of(schema): self._tools.get(name_of(schema)) or SchemaTool(schema)
            for schema in schemas
        }

    def begin(self, calls: Sequence[Message]) -> Callable[[], list[Outcome]]:
        """Start a message's calls, and return the function to call, once, for their outcomes.

        They run beside the caller, so that other episodes' calls can begin meanwhile. The first
        call that needs the calling thread, and all after it, wait until that function is called.
        """
        early = list(takewhile(self._can_run_beside_caller, calls))
        late = calls[len(early) :]
        if not early:
            return partial(self.run, late)
        running = on_own_thread(partial(self.run, early))
        return lambda: running.result() + self.run(late)

    def run(self, calls: Sequence[Message]) -> list[Outcome]:
        """Run calls one after another, and wait for them."""
        return [self._outcome_of(call) for call in calls]

    def check(self, call: Message) -> Outcome:
        """Return whether a call is well formed, and do not run it."""
        try:
            self._prepare(call)
        except MalformedCall as error:
            return _failure(str(error), malformed=True)
        return Outcome("")

    def _can_run_beside_caller(self, call: Message) -> bool:
        tool = self._tools.get(call["function"]["name"])
        return tool is None or not tool.needs_calling_thread

    def _prepare(self, call: Message) -> Work:
        name = call["function"]["name"]
        arguments = arguments_of(call)
        if arguments is None:
            quoted = call["function"]["arguments"][:_QUOTED_CHARS]
            raise MalformedCall(f"the call is malformed ({quoted})")
        if name not in self._tools:
            raise MalformedCall(f"there is no tool {name}, only {', '.join(self._tools)}")
        return self._tools[name].prepare(arguments)

    def _outcome_of(self, call: Message) -> Outcome:
        name = call["function"]["name"]
        try:
            work = self._prepare(call)
        except MalformedCall as error:
            return _failure(str(error), malformed=True)

        # A call that times out may go on running in its context, so each gets a copy.
        context = self._context.copy()
        with exit_as_error(f"The tool {name}"):
            try:
                text = self._text_in_time(work, context, self._tools[name].needs_calling_thread)
            except TimedOut:
                warn(f"The tool {name} took over {self._timeout:g} s, which is --tool_timeout.")
                return _failure(f"{name} gave no result within {self._timeout:g} s")
            except ToolsUnavailable as error:
                raise InputError(str(error)) from None
            except Exception as error:  # the model is told, and may try again
                return _failure(f"{type(error).__name__}: {error}")
            finally:
                self._context = context.copy()

        if len(text) > MAX_RESULT_CHARS:
            warn(f"The tool {name} gave a result of over {MAX_RESULT_CHARS:,} characters.")
            return _failure(f"the result is over the limit of {MAX_RESULT_CHARS:,} characters")
        return Outcome(text)

    def _text_in_time(self, work: Work, context: Context, on_calling_thread: bool) -> str:
        """Run a call and return its result as text, or raise `TimedOut`."""
        if on_calling_thread:
            with _CALLING_THREADS_TURN, interrupted_after(self._timeout):
                deadline = time.monotonic() + self._timeout
                result = context.run(_text_or_awaitable, work)
        else:
            deadline = time.monotonic() + self._timeout
            running = on_own_thread(partial(context.run, _text_or_awaitable, work))
            result = _result_by(deadline, running)
        if inspect.isawaitable(result):
            result = _result_by(deadline, in_background(result, context))
        return result_text(result)


def _source_of(tool: GivenTool) -> ToolSource:
    if isinstance(tool, type):
        return ClassTools(tool)
    if isinstance(tool, dict):
        return StatelessSource([SchemaTool(tool)])
    if isinstance(tool, ToolSource):
        return tool
    return StatelessSource([FunctionTool(tool)])


def _text_or_awaitable(work: Work) -> object:
    """Run a call. Its result is read here too, since that may be a cursor or a generator."""
    result = work()
    return result if inspect.isawaitable(result) else result_text(result)


def _result_by(deadline: float, running: Future[T]) -> T:
    wait([running], deadline - time.monotonic())
    if not running.done():
        running.cancel()  # this stops a coroutine; a thread can only be left behind
        raise TimedOut
    return running.result()


def _failure(cause: str, malformed: bool = False) -> Outcome:
    return Outcome(f"Error: {cause[:_MAX_ERROR_CHARS]}", failed=True, malformed=malformed)
