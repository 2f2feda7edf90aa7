"""A task as an environment of verifiers 0.3.

Its classes are defined inside functions, so that this module also imports under verifiers 0.4.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import verifiers as vf
from datasets import Dataset
from pydantic import BaseModel

from guessgym.errors import InputError
from guessgym.registry import load_task
from guessgym.replies import with_reasoning
from guessgym.task import Example, Task, text_of
from guessgym.types import Info

_Chat = str | Sequence[Mapping[str, Any] | BaseModel] | None  # verifiers passes any of these.


def legacy_env(task_id: str, arguments: Mapping[str, Any]) -> "vf.Environment":
    """Return the task as an environment with both of its splits."""
    if not hasattr(vf, "SingleTurnEnv"):
        raise InputError(
            f"load_environment needs verifiers 0.3.1. With this version, run `vf-eval {task_id}`."
        )
    task = load_task(task_id, arguments)
    env_class = _conversation_class(task) if task.moves else vf.SingleTurnEnv
    return env_class(
        dataset=_dataset(task, "train"),
        eval_dataset=_dataset(task, "eval"),
        rubric=_rubric(task),
    )


def _conversation_class(task: Task[Any]) -> type:
    """Return the class of an environment that goes on while the task follows a reply up."""

    class Conversation(vf.MultiTurnEnv):
        """The task takes the user's turns."""

        async def env_response(
            self, messages: _Chat, state: dict[str, Any], **_: object
        ) -> list[BaseModel]:
            """Return what the task says next, or end the episode."""
            example, reply = _last_turn(task, state["info"], messages)
            follow_up = task.follow_up(example, reply)
            if follow_up:
                _example, said = follow_up
                return [vf.UserMessage(content=said)]
            state["final_env_response"] = []
            return []

    return Conversation


def _dataset(task: Task[Any], split: str) -> Dataset | None:
    rows = [
        {
            "prompt": task.messages(example),
            "answer": example.answer,
            "info": {"split": split, "index": index, "id": example.id, "level": example.level},
        }
        for index, example in enumerate(task.examples(split))
    ]
    return Dataset.from_list(rows) if rows else None


def _rubric(task: Task[Any]) -> "vf.Rubric":
    """Return a rubric with a reward function for each of the task's weighted metrics."""

    class StrictRubric(vf.Rubric):
        """It lets an exception through, which verifiers' own rubric turns into a reward of 0."""

        async def _call_individual_reward_func(
            self, func: Callable[..., float], state: Mapping[str, Any]
        ) -> float:
            return float(func(completion=state["completion"], info=state["info"]))

    functions = [_reward_function(task, name) for name in task.weights]
    return StrictRubric(funcs=functions, weights=list(task.weights.values()))


def _reward_function(task: Task[Any], metric: str) -> Callable[..., float]:
    def reward(completion: _Chat, info: Info, **_: object) -> float:
        example, reply = _last_turn(task, info, completion)
        return task.score(example, reply).metrics[metric]

    reward.__name__ = metric  # verifiers reports it under this name.
    return reward


def _last_turn(task: Task[Any], info: Info, chat: _Chat) -> tuple[Example, str]:
    """Return the example as it stood at the chat's last reply, and that reply."""
    *earlier, last = _replies(chat) or [""]
    example = task.examples(info["split"])[info["index"]]
    return task.after(example, earlier), last


def _replies(chat: _Chat) -> list[str]:
    """Return what the model said in each turn, with its reasoning."""
    if isinstance(chat, str):
        return [chat]
    replies = []
    for message in chat or ():
        fields = message if isinstance(message, Mapping) else message.model_dump()
        if fields.get("role", "assistant") == "assistant":
            text = text_of(fields.get("content") or "")
            replies.append(with_reasoning(text, fields.get("reasoning_content")))
    return replies
