"""The episodes of someone else's verifiers 0.3 environment."""

import inspect
import logging
from collections.abc import Mapping
from functools import partial
from types import MethodType
from typing import Any

import verifiers as vf
from verifiers.types import Response, ResponseMessage, ToolCall

from guessgym.adapters.verifiers.bridge import Ask, Outcome, Problem
from guessgym.adapters.verifiers.guard import guarded, judge_need, refusal
from guessgym.calls import calls_of
from guessgym.errors import InputError
from guessgym.task import SPLITS

_REMOTE_TOOLS = ("MCPEnv", "BrowserEnv", "PythonEnv", "CliAgentEnv", "RLMEnv")


def episodes(
    env_id: str, for_split: Mapping[str, Mapping[str, Any]]
) -> tuple[list[Problem], list[Problem]]:
    env = _load(env_id, for_split["train"])
    other = env if for_split["eval"] == for_split["train"] else _load(env_id, for_split["eval"])
    train, held_out = env.build_dataset(), other.build_eval_dataset()
    if other is not env and held_out is None:
        held_out = other.build_dataset()
    guards = [partial(guarded, env_id, dict(for_split[split])) for split in SPLITS]
    return _problems(env, train, guards[0]), _problems(other, held_out, guards[1])


def _load(env_id: str, arguments: Mapping[str, Any]) -> Any:
    vf.setup_logging(logging.getLevelName(logging.CRITICAL))  # its errors reach the user from here
    try:
        env = vf.load_environment(env_id, **arguments)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"verifiers/{env_id}: {error}") from None
    for member in getattr(env, "envs", [env]):
        if any("Sandbox" in kind.__name__ for kind in type(member).__mro__):
            raise refusal(env_id, "a sandbox")
        if any(kind.__name__ in _REMOTE_TOOLS for kind in type(member).__mro__):
            raise refusal(env_id, "tools that are not plain functions")
        if member.rubric.has_group_rewards:
            raise refusal(env_id, "rewards that compare a whole group")
        for rubric in _rubrics(member.rubric):
            judge = getattr(rubric, "judge_client", None)
            if judge and (need := judge_need(judge, dict(arguments))):
                raise refusal(env_id, need)
            rubric._call_individual_reward_func = MethodType(_call_reward, rubric)
    return env


def _rubrics(rubric: Any) -> list[Any]:
    return [rubric, *(each for part in getattr(rubric, "rubrics", ()) for each in _rubrics(part))]


async def _call_reward(rubric: Any, func: Any, state: Any) -> float:
    """verifiers' own version turns an exception into a reward of 0."""
    wanted, offered = inspect.signature(func).parameters, rubric.score_objects(state)
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in wanted.values()):
        offered = {name: value for name, value in offered.items() if name in wanted}
    result = func(**offered)
    return float(await result if inspect.isawaitable(result) else result)


def _problems(env: Any, dataset: Any, guard: Any) -> list[Problem]:
    rows, run = [] if dataset is None else dataset.to_list(), partial(_run, env, guard)
    return [Problem(row, row, str(row.get("answer") or ""), partial(run, row)) for row in rows]


async def _run(env: Any, guard: Any, row: dict[str, Any], ask: Ask) -> Outcome:
    with guard():
        state = await env._run_rollout_state(row, _Client(ask), "policy", {})
    if state.get("error"):
        raise state["error"]
    return state["reward"], state["metrics"] or {}


class _Client(vf.Client):
    """Only `get_response` is used: there is no service whose format needs converting."""

    async def get_response(self, prompt: Any, model: str, *_: Any, **options: Any) -> Any:
        given = (tool.model_dump(exclude_none=True) for tool in options.get("tools") or ())
        tools = [{"type": "function", "function": function} for function in given]
        said = await self.client([message.model_dump() for message in prompt], tools)
        calls = [ToolCall(id=call["id"], **call["function"]) for call in calls_of(said)]
        message = ResponseMessage(
            content=said["content"],
            tool_calls=calls or None,
            finish_reason="stop",
            is_truncated=False,
        )
        return Response(id="", created=0, model=model, message=message)


_Client.__abstractmethods__ = frozenset()
