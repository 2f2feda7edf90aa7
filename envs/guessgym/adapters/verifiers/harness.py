"""A verifiers 0.4 harness that chats, and calls tools in process: no sandbox and no shell."""

import asyncio
from contextvars import ContextVar
from functools import cache
from typing import Any

import httpx
import verifiers.v1 as vf
from mcp.server.mcpserver.tools import Tool
from verifiers.v1.mcp.server import _call_state
from verifiers.v1.utils.decorators import discover_decorated

from guessgym.background import is_async
from guessgym.calls import Message, arguments_of, as_text, calls_of, tool_result

__all__ = ["ChatHarness"]

TOOLSETS: ContextVar[list[Any]] = ContextVar("toolsets")  # of the episode
_tls = cache(httpx.create_ssl_context)  # making one takes longer than a rollout


class ChatHarness(vf.Harness[vf.HarnessConfig]):
    """One chat call a turn, through verifiers' recording endpoint."""

    APPENDS_SYSTEM_PROMPT = True
    SUPPORTS_RESUME = True
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
    ) -> Any:
        messages = [{"role": "system", "content": data.system_prompt}] if data.system_prompt else []
        if isinstance(data.prompt, str):
            messages.append({"role": "user", "content": data.prompt})
        else:
            messages += [message.model_dump(exclude_none=True) for message in data.prompt or ()]
        tools = {tool.name: tool for toolset in TOOLSETS.get([]) for tool in _tools(toolset)}
        request: dict[str, Any] = {"model": ctx.model, "messages": messages}
        if tools:
            shown = (
                t.model_dump(include={"name", "description", "parameters"}) for t in tools.values()
            )
            request["tools"] = [{"type": "function", "function": function} for function in shown]
            _call_state.set(trace.state)
        # The endpoint is plain HTTP on this host, and applies the run's own timeouts.
        async with httpx.AsyncClient(timeout=None, trust_env=False, verify=_tls()) as client:
            while True:
                response = await client.post(
                    f"{endpoint.rstrip('/')}/chat/completions",
                    headers={"Authorization": f"Bearer {secret}"},
                    json=request,
                )
                said = (
                    {}
                    if response.is_error or not tools
                    else response.json()["choices"][0]["message"]
                )
                if not (calls := calls_of(said)):
                    break
                messages += [said, *await asyncio.gather(*(_answer(call, tools) for call in calls))]
        failure = response.text if response.is_error else ""
        return vf.ProgramResult(exit_code=int(response.is_error), stdout="", stderr=failure)


def _tools(toolset: Any) -> list[Any]:
    """Named as verifiers' own harnesses name them."""
    prefix = toolset.server_name and f"{toolset.server_name}_"
    methods = discover_decorated(toolset, "tool")
    return [
        Tool.from_function(m, prefix + (getattr(m, "tool_name", None) or m.__name__))
        for m in methods
    ]


async def _answer(call: Message, tools: dict[str, Any]) -> Message:
    try:
        if (arguments := arguments_of(call)) is None:
            raise ValueError("the call is malformed")
        method = tools[call["function"]["name"]].fn
        running = (
            method(**arguments) if is_async(method) else asyncio.to_thread(method, **arguments)
        )
        return tool_result(call, as_text(await running))
    except Exception as error:  # the model is told, as it would be over MCP
        return tool_result(call, f"Error: {type(error).__name__}: {error}")
