"""The tools of an MCP server, which the official client starts and talks to over stdio."""

import atexit
import os
import shlex
import sys
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import anyio
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.types import CONNECTION_CLOSED, CallToolResult, TextContent, TextResourceContents

from guessgym.background import in_background
from guessgym.errors import InputError
from guessgym.tools.protocol import EpisodeTools, ToolsUnavailable, tool_schema
from guessgym.tools.results import result_text
from guessgym.tools.schemas import SchemaTool

_SECONDS_TO_START = 60
_SECONDS_TO_STOP = 10  # the client kills a server that has not left after four


class ToolError(Exception):
    """The server says that a call failed."""


class McpTools:
    """One server process, which all episodes share. After `close`, the next episode restarts it."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._lock = threading.Lock()
        self._connection = _Connection(command)
        try:
            self._tools = [SchemaTool(schema, self._call) for schema in self._connection.schemas]
            if not self._tools:
                raise InputError(f"The MCP server `{shlex.join(command)}` has no tools.")
        except InputError:
            self.close()
            raise
        self.schemas = [tool.schema for tool in self._tools]

    def start_episode(self, row: Mapping[str, object]) -> EpisodeTools:
        """Return the server's tools, whatever the row."""
        with self._lock:
            if self._connection.closed:
                self._connection = _Connection(self._command)
        return EpisodeTools(self._tools)

    def close(self) -> None:
        """Stop the server."""
        with self._lock:
            self._connection.close()

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        try:
            result = await self._connection.client.call_tool(name, arguments)
        except MCPError as error:
            if error.code != CONNECTION_CLOSED:
                raise
            command = shlex.join(self._command)
            raise ToolsUnavailable(f"The MCP server `{command}` has stopped.") from None
        if result.is_error:
            raise ToolError(_text_of(result))
        return _text_of(result)


class _Connection:
    """A running server. One task holds its client open, since that same task must close it."""

    client: Client

    def __init__(self, command: Sequence[str]) -> None:
        self.closed = False
        self.schemas: list[dict[str, Any]] = []
        self._ready: Future[None] = Future()
        self._ended: Future[None] = Future()
        self._serving = in_background(self._serve(command))
        atexit.register(self.close)
        wait([self._ready, self._serving], _SECONDS_TO_START, FIRST_COMPLETED)
        if not self._ready.done():
            cause = f"no answer within {_SECONDS_TO_START} s"
            if self._serving.done():
                cause = _first_cause(self._serving.exception())
            self.close()
            raise InputError(f"The MCP server `{shlex.join(command)}` did not start: {cause}")

    def close(self) -> None:
        """Stop the server, and wait until it has gone."""
        self.closed = True
        atexit.unregister(self.close)
        self._serving.cancel()
        wait([self._ended], _SECONDS_TO_STOP)

    async def _serve(self, command: Sequence[str]) -> None:
        server = StdioServerParameters(command=command[0], args=list(command[1:]), cwd=os.getcwd())
        try:
            # In a notebook `sys.stderr` is no file, and a process cannot write to it.
            async with Client(stdio_client(server, sys.__stderr__ or sys.stderr)) as self.client:
                await self._list_tools()
                self._ready.set_result(None)
                await anyio.sleep_forever()
        finally:
            self._ended.set_result(None)

    async def _list_tools(self) -> None:
        cursor = None
        while True:
            page = await self.client.list_tools(cursor=cursor)
            for tool in page.tools:
                self.schemas.append(
                    tool_schema(tool.name, tool.description or "", tool.input_schema)
                )
            cursor = page.next_cursor
            if not cursor:
                return


def _text_of(result: CallToolResult) -> str:
    """Return a result's parts, a line each. A part that is not text is only named."""
    if not result.content and result.structured_content is not None:
        return result_text(result.structured_content)
    lines = []
    for part in result.content:
        inner = getattr(part, "resource", part)
        is_text = isinstance(inner, TextContent | TextResourceContents)
        lines.append(inner.text if is_text else f"[{part.type}]")  # type: ignore[union-attr]
    return "\n".join(lines)


def _first_cause(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error)
