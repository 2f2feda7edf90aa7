"""The episodes of someone else's verifiers 0.4 environment.

Its defaults would start a remote sandbox, give the model a shell and call Prime's endpoint. Here
it runs in process with a harness that only chats, and its model is a server of ours on loopback.
"""

import atexit
import dis
import inspect
import re
import secrets
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import cache, partial
from typing import Any

from aiohttp import web
from pydantic import ValidationError
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.mcp import Toolset
from verifiers.v1.runtimes.subprocess import SubprocessRuntime
from verifiers.v1.utils import loaders

from guessgym.adapters.verifiers import harness
from guessgym.adapters.verifiers.bridge import Ask, Outcome, Problem
from guessgym.adapters.verifiers.guard import SANDBOX, guarded, judge_need, refusal, watch
from guessgym.background import in_background
from guessgym.errors import InputError

_HARNESS = "guessgym_chat_harness"
_REMOTE_TOOLS = "tools that are not plain functions"
_ENDLESS_TASKS = 10_000  # taken from a taskset that never ends

sys.modules[_HARNESS] = harness  # verifiers finds a harness by the name of a top-level module


def episodes(
    env_id: str, for_split: Mapping[str, Mapping[str, Any]]
) -> tuple[list[Problem], list[Problem]]:
    train, held_out = for_split["train"], for_split["eval"]
    usual = _config(env_id, train).taskset.model_dump()
    for name in (name for name in usual if name.endswith("split") and name not in train):
        if re.match("test|eval|val|dev", str(usual[name])):  # a default that is meant for scoring
            train = {**train, name: "train"}
    return _problems(env_id, train), _problems(env_id, held_out) if held_out != train else []


def _config(env_id: str, arguments: Mapping[str, Any]) -> Any:
    try:
        loaders.taskset_class(env_id)
        return loaders.resolve_env_config({"taskset": {**arguments, "id": env_id}})
    except (ModuleNotFoundError, AttributeError, TypeError, ValidationError) as error:
        raise InputError(f"verifiers/{env_id}: {' '.join(str(error).split())}") from None


def _problems(env_id: str, arguments: Mapping[str, Any]) -> list[Problem]:
    settings, config = {"taskset": {**arguments, "id": env_id}}, _config(env_id, arguments)
    seats = agent_config_fields(config)
    if len(seats) != 1:
        raise refusal(env_id, f"several agents ({', '.join(seats)})")
    [(name, seat)] = seats.items()
    if seat.harness or loaders.default_harness_id(env_id) != "bash":
        own = loaders.harness_class(config.agent_harnesses()[name].id)
        if own.EXECUTES_CODE or own.NEEDS_CONTAINER:
            raise refusal(env_id, "a sandbox for its harness")
    local = {"harness": {"id": _HARNESS}, "runtime": {"type": "subprocess"}}
    local |= {"model": None, "client": None}  # type: ignore[dict-item]
    env = loaders.load_environment(loaders.resolve_env_config({**settings, name: local}))
    tasks = list(env.taskset if env.taskset.bounded else env.taskset.take(_ENDLESS_TASKS))
    shared = env.taskset.toolsets(env.taskset.config)
    if not all(map(_is_plain, shared)):
        raise refusal(env_id, _REMOTE_TOOLS)
    env.taskset.toolsets = lambda config: []  # verifiers would serve them over MCP
    for task in tasks:
        if need := _need(task, dict(arguments)):
            raise refusal(env_id, need)
    for method in ("run", "run_background", "open_process", "write"):
        watch(SubprocessRuntime, method)
    host = _Host(env, shared, partial(guarded, env_id, dict(arguments)))
    return [
        Problem(
            task.hash,
            task.data.model_dump(mode="json"),
            str(getattr(task.data, "answer", "") or ""),
            partial(host.run, task),
        )
        for task in tasks
    ]


def _need(task: Any, arguments: dict[str, Any]) -> str | None:
    if task.NEEDS_CONTAINER or task.data.image:
        return "a sandbox"
    if not all(map(_is_plain, type(task).toolsets(task.config))):
        return _REMOTE_TOOLS
    hooks = [task.setup, task.finalize, *task.hooks("metric"), *task.hooks("reward")]
    if any(_reads_runtime(getattr(inspect.unwrap(hook), "__code__", None)) for hook in hooks):
        return SANDBOX
    return next(filter(None, (judge_need(judge, arguments) for judge in task.config.judges)), None)


def _is_plain(toolset: Any) -> bool:
    config = toolset.config
    elsewhere = (
        config.url or getattr(config, "colocated", False) or config.runtime.type != "subprocess"
    )
    return not elsewhere and type(toolset).register is Toolset.register


@cache
def _reads_runtime(code: Any) -> bool:
    """Many only take it, as the base class's signature has it."""
    steps = dis.get_instructions(code) if code else ()
    return any(step.opname.startswith("LOAD_FAST") and step.argval == "runtime" for step in steps)


class _Host:
    """Serves the env, and the model that it calls. Each episode's model has a name of its own."""

    def __init__(self, env: Any, shared: list[Any], guard: Any) -> None:
        self._shared, self._guard = shared, guard
        self._env, self._asks, self._stack = env, dict[str, Ask](), AsyncExitStack()
        self._client = in_background(self._start()).result()
        atexit.register(lambda: in_background(self._stack.aclose()).result(timeout=10))

    async def run(self, task: Any, ask: Ask) -> Outcome:
        self._asks[model := secrets.token_hex(16)] = ask
        try:
            with self._guard():
                own, task.toolsets = type(task).toolsets(task.config), lambda config: []
                for toolset in own:
                    await toolset.setup()
                    await toolset.setup_task(task.data)
                harness.TOOLSETS.set([*own, *self._shared])
                episode = await self._env.run_episode(task, ModelContext(model, self._client))
        finally:
            del self._asks[model]
        if not episode.ok:
            error = [*(e for trace in episode.traces for e in trace.errors), *episode.errors][0]
            raise RuntimeError(f"{error.type}: {error.message}\n{error.traceback or ''}")
        if len(episode.traces) > 1:
            raise InputError(
                "It makes several attempts in an episode, and only one can be scored here."
            )
        [trace] = episode.traces
        rewards = {name: reward.score for name, reward in trace.rewards.items() if reward}
        return trace.reward, {**trace.metrics, **rewards}

    async def _start(self) -> Any:
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        for toolset in self._shared:
            await toolset.setup()
        await self._stack.enter_async_context(self._env.serving())
        self._stack.push_async_callback(runner.cleanup)
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        return EvalClientConfig(base_url=url, api_key_var="GUESSGYM_NO_KEY")

    async def _complete(self, request: Any) -> Any:
        body = await request.json()
        message = await self._asks[body["model"]](body["messages"], body.get("tools") or [])
        choices = [{"index": 0, "finish_reason": "stop", "message": message}]
        head = {"id": "0", "object": "chat.completion", "created": 0, "model": body["model"]}
        return web.json_response({**head, "choices": choices})
