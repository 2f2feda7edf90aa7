"""The problems of someone else's verifiers 0.3 environment."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any

import verifiers as vf
from datasets import Dataset
from pydantic import BaseModel
from verifiers.types import Response, ResponseMessage, State, ToolCall

from guessgym.adapters.verifiers.bridge import Ask, Outcome, Problem
from guessgym.adapters.verifiers.guard import REMOTE_TOOLS, guarded, judge_need, refusal
from guessgym.calls import calls_of
from guessgym.errors import InputError
from guessgym.origin import Arguments
from guessgym.secrets import masked

_ENVS_WITH_REMOTE_TOOLS = ("MCPEnv", "BrowserEnv", "PythonEnv", "CliAgentEnv", "RLMEnv")


def load_problems(
    env_id: str, for_split: Mapping[str, Arguments]
) -> tuple[list[Problem], list[Problem]]:
    """Return the problems of train and of eval. The latter are empty if the env has none."""
    train_env = _LoadedEnv(env_id, for_split["train"])
    train = train_env.problems(train_env.env.build_dataset())
    if for_split["eval"] == for_split["train"]:
        return train, train_env.problems(train_env.env.build_eval_dataset())

    eval_env = _LoadedEnv(env_id, for_split["eval"])
    held_out = eval_env.env.build_eval_dataset()
    if held_out is None:  # The eval arguments alone set its problems apart.
        held_out = eval_env.env.build_dataset()
    return train, eval_env.problems(held_out)


class _LoadedEnv:
    """An environment that has been loaded with some arguments, and found able to run here."""

    def __init__(self, env_id: str, arguments: Arguments) -> None:
        self._env_id = env_id
        self._arguments = arguments
        # Its errors reach the user from here, so it need not log them too.
        vf.setup_logging(logging.getLevelName(logging.CRITICAL))
        try:
            self.env = vf.load_environment(env_id, **arguments)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"verifiers/{env_id}: {masked(str(error))}") from None

        for member in getattr(self.env, "envs", [self.env]):  # It may be a group of envs.
            need = _need(member, arguments)
            if need:
                raise refusal(env_id, need)
            for rubric in _rubrics_in(member.rubric):
                rubric._call_individual_reward_func = MethodType(_call_reward, rubric)

    def problems(self, dataset: Dataset | None) -> list[Problem]:
        """Return a problem for each row."""
        if dataset is None:
            return []
        return [
            Problem(
                content=row,
                fields=row,
                answer=str(row.get("answer") or ""),
                run=partial(self._run, row),
            )
            for row in dataset.to_list()
        ]

    async def _run(self, row: dict[str, Any], ask: Ask) -> Outcome:
        with guarded(self._env_id, self._arguments):
            state = await self.env._run_rollout_state(row, _Client(ask), "policy", {})
        if state.get("error"):
            raise state["error"]
        return state["reward"], state["metrics"] or {}


def _need(env: "vf.Environment", arguments: Arguments) -> str | None:
    """Return what the env needs and does not get here, if there is anything."""
    class_names = [kind.__name__ for kind in type(env).__mro__]
    if any("Sandbox" in name for name in class_names):
        return "a sandbox"
    if any(name in _ENVS_WITH_REMOTE_TOOLS for name in class_names):
        return REMOTE_TOOLS
    if env.rubric.has_group_rewards:
        return "rewards that compare a whole group"
    for rubric in _rubrics_in(env.rubric):
        judge = getattr(rubric, "judge_client", None)
        need = judge_need(judge, arguments) if judge else None
        if need:
            return need
    return None


def _rubrics_in(rubric: "vf.Rubric") -> Iterator["vf.Rubric"]:
    """Yield the rubric and, if it is a group, all those inside it."""
    yield rubric
    for part in getattr(rubric, "rubrics", ()):
        yield from _rubrics_in(part)


async def _call_reward(rubric: "vf.Rubric", func: Callable[..., Any], state: State) -> float:
    """Call a reward function. verifiers' own version turns an exception into a reward of 0."""
    wanted = inspect.signature(func).parameters
    offered = rubric.score_objects(state)
    takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in wanted.values())
    if not takes_all:
        offered = {name: value for name, value in offered.items() if name in wanted}
    result = func(**offered)
    if inspect.isawaitable(result):
        result = await result
    return float(result)


class _Client(vf.Client):
    """The env's model. Its `client` is the function that asks our player."""

    async def get_response(
        self, prompt: Sequence[BaseModel], model: str, *_: object, **options: Any
    ) -> Response:
        """Return the player's reply to the chat."""
        messages = [message.model_dump() for message in prompt]
        tools = [
            {"type": "function", "function": tool.model_dump(exclude_none=True)}
            for tool in options.get("tools") or ()
        ]
        reply = await self.client(messages, tools)
        calls = [ToolCall(id=call["id"], **call["function"]) for call in calls_of(reply)]
        message = ResponseMessage(
            content=reply["content"],
            tool_calls=calls or None,
            finish_reason="stop",
            is_truncated=False,
        )
        return Response(id="", created=0, model=model, message=message)


# Its other methods convert to and from a service's format, and there is no service.
_Client.__abstractmethods__ = frozenset()
