"""Playing one reply through an environment, wrappers and all."""

import math
from dataclasses import dataclass
from typing import Any

import gymnasium

from guessgym.env import GuessEnv
from guessgym.errors import InputError
from guessgym.task import Messages, Task

Env = gymnasium.Env[str, str]


@dataclass(frozen=True, slots=True)
class Rollout:
    """A scored reply. Saved evaluations and run folders store these fields."""

    id: str
    cluster: str
    level: str
    text: str
    reply: str
    guess: str
    answer: str
    reward: float
    metrics: dict[str, float]
    repeat: int = 0

    def value(self, name: str) -> float:
        return self.reward if name == "reward" else self.metrics[name]


def task_of(env: Env) -> Task[Any]:
    if not isinstance(env.unwrapped, GuessEnv):
        raise InputError(f"Expected a guessgym environment, not {type(env.unwrapped).__name__}.")
    return env.unwrapped.task


def messages_at(env: Env, split: str, index: int) -> Messages:
    messages: Messages = env.reset(options={"split": split, "index": index})[1]["messages"]
    return messages


def play(env: Env, split: str, index: int, reply: str, repeat: int = 0) -> Rollout:
    example = task_of(env).examples(split)[index]
    env.reset(options={"split": split, "index": index})
    _, reward, _, _, info = env.step(reply)
    if not math.isfinite(reward):
        raise InputError(f"The environment gave the reward {reward} on example {example.id}.")
    return Rollout(
        example.id,
        example.cluster,
        info["level"],
        example.text,
        reply,
        info["guess"],
        info["answer"],
        float(reward),
        info["metrics"],
        repeat,
    )
