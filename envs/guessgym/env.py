"""Any task as a one-step Gymnasium environment."""

import operator
from typing import Any

import gymnasium
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from guessgym.errors import InputError, unknown
from guessgym.registry import load_task
from guessgym.spaces import UnicodeText
from guessgym.task import Example, Score, Task

_RESET_OPTIONS = ("index", "split")


class GuessEnv(gymnasium.Env[str, str]):
    """`reset` shows a prompt, and `step` scores one reply and ends the episode."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}

    def __init__(
        self,
        task: str | Task[Any],
        split: str = "train",
        render_mode: str | None = None,
        **arguments: Any,
    ) -> None:
        if render_mode not in (None, "ansi"):
            raise unknown("render_mode", str(render_mode), ["ansi"])
        self.task = load_task(task, arguments) if isinstance(task, str) else task
        self.split, self.render_mode = split, render_mode
        self.num_examples = len(self.task.examples(split))
        self.observation_space, self.action_space = UnicodeText(), UnicodeText()
        self._example: Example | None = None
        self._prompt = ""
        self._score: Score | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        options = options or {}
        for name in options:
            if name not in _RESET_OPTIONS:
                raise unknown("reset option", name, _RESET_OPTIONS)
        split = options.get("split", self.split)
        examples = self.task.examples(split)
        if not examples:
            raise InputError(f"The {split} split has no examples.")
        index = options.get("index")
        index = operator.index(self.np_random.integers(len(examples)) if index is None else index)
        if not 0 <= index < len(examples):
            raise IndexError(f"index {index} is outside the {len(examples)} {split} examples.")
        example = self._example = examples[index]
        self._score = None
        messages = self.task.messages(example)
        self._prompt = "\n\n".join([message["content"] for message in messages])
        info = {"id": example.id, "index": index, "level": example.level, "messages": messages}
        return self._prompt, info

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        example = self._example
        if example is None or self._score is not None:
            raise ResetNeeded("An episode is one step: call reset() first.")
        if not isinstance(action, str):
            raise TypeError(f"An action is the reply as a str, not {type(action).__name__}.")
        reward, metrics, guess = self._score = self.task.score(example, action)
        info = {
            "metrics": metrics,
            "answer": example.answer,
            "guess": guess,
            "level": example.level,
        }
        return "", reward, True, False, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._example is None or self._score is None:
            return self._prompt
        success = self._score.metrics[self.task.success_metric]
        verdict = {1.0: "right", 0.0: "wrong"}.get(success, f"{success:.0%} right")
        return (
            f"{self._prompt}\n\nGuess: {self._score.guess or '(none)'}\n"
            f"Answer: {self._example.answer}\nVerdict: {verdict}, reward {self._score.reward:g}"
        )


def make_vector_env(num_envs: int, **arguments: Any) -> SyncVectorEnv:
    """Gymnasium's default autoreset would ignore every second action of a one-step episode."""
    first = GuessEnv(**arguments)
    return SyncVectorEnv(
        [lambda: GuessEnv(first.task, first.split, first.render_mode)] * num_envs,
        autoreset_mode=AutoresetMode.SAME_STEP,
    )
