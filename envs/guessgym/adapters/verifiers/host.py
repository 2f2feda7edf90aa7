"""Run the episodes of a verifiers 0.4 environment, whose model is a server of ours on loopback."""

import atexit
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.mcp import Toolset

from guessgym.adapters.verifiers import harness
from guessgym.adapters.verifiers.bridge import Ask, Outcome
from guessgym.adapters.verifiers.guard import guarded
from guessgym.background import in_background
from guessgym.errors import InputError
from guessgym.origin import Arguments

_LARGEST_REQUEST_BYTES = 2**26
_SECONDS_TO_STOP = 10


class Host:
    """It serves an env, and the model that the env calls, until the process ends."""

    def __init__(
        self, env_id: str, arguments: Arguments, env: vf.Env, shared_toolsets: Sequence[Toolset]
    ) -> None:
        self._env_id = env_id
        self._arguments = arguments
        self._env = env
        self._shared_toolsets = shared_toolsets
        # Each episode's model has a random name, by which its requests find their player.
        self._players: dict[str, Ask] = {}
        self._running = AsyncExitStack()
        self._client = in_background(self._start()).result()
        atexit.register(self._stop)

    async def run(self, task: vf.Task, ask: Ask) -> Outcome:
        """Play one episode of `task`, in which `ask` gives the model's replies."""
        model = secrets.token_hex(16)
        self._players[model] = ask
        try:
            with guarded(self._env_id, self._arguments):
                own_toolsets = await _take_over_toolsets(task)
                harness.TOOLSETS.set([*own_toolsets, *self._shared_toolsets])
                episode = await self._env.run_episode(task, ModelContext(model, self._client))
        finally:
            del self._players[model]
        return _outcome(episode)

    async def _start(self) -> EvalClientConfig:
        """Start both servers, and return the settings of a client of the model."""
        app = web.Application(client_max_size=_LARGEST_REQUEST_BYTES)
        app.router.add_post("/v1/chat/completions", self._complete)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()

        for toolset in self._shared_toolsets:
            await toolset.setup()
        await self._running.enter_async_context(self._env.serving())
        self._running.push_async_callback(runner.cleanup)

        host, port = runner.addresses[0]
        return EvalClientConfig(base_url=f"http://{host}:{port}/v1", api_key_var="GUESSGYM_NO_KEY")

    def _stop(self) -> None:
        in_background(self._running.aclose()).result(timeout=_SECONDS_TO_STOP)

    async def _complete(self, request: web.Request) -> web.Response:
        """Answer a request for a chat completion, in OpenAI's form."""
        body = await request.json()
        ask = self._players[body["model"]]
        message = await ask(body["messages"], body.get("tools") or [])
        completion = {
            "id": "0",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": [{"index": 0, "finish_reason": "stop", "message": message}],
        }
        return web.json_response(completion)


async def _take_over_toolsets(task: vf.Task) -> list[Toolset]:
    """Set up the task's own toolsets, and hide them from verifiers, which would serve them."""
    toolsets: list[Toolset] = type(task).toolsets(task.config)
    task.toolsets = lambda config: []
    for toolset in toolsets:
        await toolset.setup()
        await toolset.setup_task(task.data)
    return toolsets


def _outcome(episode: vf.Episode) -> Outcome:
    """Return an episode's reward and metrics, or raise the error that ended it."""
    if not episode.ok:
        errors_of_traces = [error for trace in episode.traces for error in trace.errors]
        first = [*errors_of_traces, *episode.errors][0]
        raise RuntimeError(f"{first.type}: {first.message}\n{first.traceback or ''}")
    if len(episode.traces) > 1:
        raise InputError(
            "It makes several attempts in an episode, and only one can be scored here."
        )
    [trace] = episode.traces
    rewards = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return trace.reward, {**trace.metrics, **rewards}
