"""A verifiers 0.4 harness that chats, and calls tools in process: no sandbox and no shell."""

import asyncio
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx
import verifiers.v1 as vf
from mcp.server.mcpserver.tools import Tool
from verifiers.v1.clients import ModelContext
from verifiers.v1.mcp import Toolset
from verifiers.v1.mcp.server import _call_state
from verifiers.v1.utils.decorators import discover_decorated

from guessgym.background import is_async
from guessgym.calls import Message, arguments_of, as_text, calls_of, tool_result
from guessgym.task import Messages
from guessgym.types import ToolSchema

__all__ = ["ChatHarness"]  # verifiers looks for a module's harness here.

TOOLSETS: ContextVar[Sequence[Toolset]] = ContextVar("toolsets")  # Those of the current episode.
_ssl_context = cache(httpx.create_ssl_context)  # Making one takes longer than a rollout.


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """It makes one chat call a turn, through verifiers' recording endpoint."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: ModelContext,
        trace: vf.Trace,
        runtime: object,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        """Ask the model, and run the tools that it calls, until it replies without a call."""
        messages = _opening(data)
        request: dict[str, Any] = {"model": ctx.model, "messages": messages}
        tools = _tools_by_name(TOOLSETS.get([]))
        if tools:
            request["tools"] = [_schema(tool) for tool in tools.values()]
            _call_state.set(trace.state)

        url = f"{endpoint.rstrip('/')}/chat/completions"
        headers = {"Authorization": f"Bearer {secret}"}
        # The endpoint is plain HTTP on this host, and applies the run's own timeouts.
        async with httpx.AsyncClient(
            timeout=None, trust_env=False, verify=_ssl_context()
        ) as client:
            while True:
                response = await client.post(url, headers=headers, json=request)
                if response.is_error:
                    return vf.ProgramResult(exit_code=1, stdout="", stderr=response.text)
                if not tools:
                    break
                reply = response.json()["choices"][0]["message"]
                if not calls_of(reply):
                    break
                messages.append(reply)
                for call in calls_of(reply):  # In order, since one may depend on another.
                    messages.append(await _result_of(call, tools))
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")


def _opening(data: vf.TaskData) -> Messages:
    """Return the chat with which a task begins."""
    messages = []
    if data.system_prompt:
        messages.append({"role": "system", "content": data.system_prompt})
    if isinstance(data.prompt, str):
        messages.append({"role": "user", "content": data.prompt})
    elif data.prompt:
        messages += [message.model_dump(exclude_none=True) for message in data.prompt]
    return messages


def _tools_by_name(toolsets: Sequence[Toolset]) -> dict[str, Tool]:
    """Return the tools, under the names that verifiers' own harnesses give them."""
    tools = {}
    for toolset in toolsets:
        for method in discover_decorated(toolset, "tool"):
            name = getattr(method, "tool_name", None) or method.__name__
            if toolset.server_name:
                name = f"{toolset.server_name}_{name}"
            tools[name] = Tool.from_function(method, name)
    return tools


def _schema(tool: Tool) -> ToolSchema:
    function = tool.model_dump(include={"name", "description", "parameters"})
    return {"type": "function", "function": function}


async def _result_of(call: Message, tools: Mapping[str, Tool]) -> Message:
    """Run a call. The model is told of an error, as it would be over MCP."""
    try:
        arguments = arguments_of(call)
        if arguments is None:
            raise ValueError("the call is malformed")
        function = tools[call["function"]["name"]].fn
        if is_async(function):
            result = await function(**arguments)
        else:
            result = await asyncio.to_thread(function, **arguments)
        return tool_result(call, as_text(result))
    except Exception as error:
        return tool_result(call, f"Error: {type(error).__name__}: {error}")
