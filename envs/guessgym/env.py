"""Any task as a Gymnasium environment."""

import copy
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from guessgym.data.images import SIDE, image_of, image_urls
from guessgym.errors import InputError, unknown
from guessgym.registry import load_task
from guessgym.spaces import UnicodeText
from guessgym.task import Example, Messages, Score, Task, continued, text_of

Observation = str | dict[str, Any]  # A task that shows photos gives a text and an image.

_RESET_OPTIONS = ("index", "split", "text")
_PHOTO_SHAPE = (SIDE, SIDE, 3)


class GuessEnv(gymnasium.Env[Any, str]):
    """`reset` shows a prompt, and `step` scores a reply, unless the task follows it up."""

    metadata = {"render_modes": ["ansi"], "render_fps": 1}

    def __init__(
        self,
        task: str | Task[Any],
        split: str = "train",
        render_mode: str | None = None,
        **arguments: Any,
    ) -> None:
        """`task` is a task, or the id of one, which is then made with `arguments`."""
        if render_mode not in (None, "ansi"):
            raise unknown("render_mode", str(render_mode), ["ansi"])
        self.task = load_task(task, arguments) if isinstance(task, str) else task
        self.split = split
        self.render_mode = render_mode
        self.num_examples = len(self.task.examples(split))

        self.action_space = UnicodeText()
        self.observation_space = UnicodeText()
        if self.task.shows_photos:
            pixels = spaces.Box(0, 255, _PHOTO_SHAPE, np.uint8)
            self.observation_space = spaces.Dict(text=UnicodeText(), image=pixels)

        self.example: Example | None = None
        self._score: Score | None = None  # It is set once the episode is over.
        # These two stay as they were handed out, so that a wrapper's changes can be told.
        self.observation: Observation = ""
        self.messages: Messages = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Show the prompt of a random example, or of the one that `options` name."""
        super().reset(seed=seed)
        index, example = self._choose_example(options or {})
        self.example = example
        self._score = None
        self.messages = self.task.messages(example)
        self.observation = self._chat_as_text()
        if self.task.shows_photos:
            photo = image_of(image_urls(self.messages)[0])
            self.observation = {"text": self.observation, "image": np.array(photo)}
        info = {
            "id": example.id,
            "index": index,
            "level": example.level,
            "messages": self._copied_messages(),
        }
        return self.observation, info

    def step(self, action: str) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Score the reply and end the episode, or else show how the task follows it up."""
        example = self.example
        if example is None or self._score is not None:
            raise ResetNeeded("The episode is over, or has not begun: call reset() first.")
        if not isinstance(action, str):
            raise TypeError(f"An action is the reply as a str, not {type(action).__name__}.")

        follow_up = self.task.follow_up(example, action)
        if follow_up:
            self.example, said = follow_up
            self.observation = said
            self.messages = continued(self.messages, action, said)
            return said, 0.0, False, False, {"messages": self._copied_messages()}

        self._score = self.task.score(example, action)
        info = {
            "metrics": self._score.metrics,
            "answer": example.answer,
            "guess": self._score.guess,
            "level": example.level,
        }
        return self._blank_observation(), self._score.reward, True, False, info

    def render(self) -> Any:
        """Return the chat as text, with the verdict once there is one."""
        if self.render_mode is None:
            return None
        if self.example is None or self._score is None:
            return self._chat_as_text()
        return (
            f"{self._chat_as_text()}\n\n"
            f"Guess: {self._score.guess or '(none)'}\n"
            f"Answer: {self.example.answer}\n"
            f"Verdict: {self._verdict(self._score)}"
        )

    def _choose_example(self, options: Mapping[str, Any]) -> tuple[int, Example]:
        """Return the example that `reset` is to show, after its index."""
        for name in options:
            if name not in _RESET_OPTIONS:
                raise unknown("reset option", name, _RESET_OPTIONS)
        split = options.get("split", self.split)
        examples = self.task.examples(split)
        if not examples:
            raise InputError(f"The {split} split has no examples.")

        if options.get("index") is None:
            index = int(self.np_random.integers(len(examples)))
        else:
            index = operator.index(options["index"])
        if not 0 <= index < len(examples):
            raise IndexError(f"index {index} is outside the {len(examples)} {split} examples.")

        example = examples[index]
        if "text" in options:  # Training varies the text.
            example = replace(example, text=options["text"])
        return index, example

    def _verdict(self, score: Score) -> str:
        reward = f"reward {score.reward:g}"
        success = score.metrics.get(self.task.success_metric)
        if success is None:  # The task has only a reward.
            return reward
        if success == 1:
            return f"right, {reward}"
        if success == 0:
            return f"wrong, {reward}"
        return f"{success:.0%} right, {reward}"

    def _blank_observation(self) -> Observation:
        if self.task.shows_photos:
            return {"text": "", "image": np.zeros(_PHOTO_SHAPE, np.uint8)}
        return ""

    def _chat_as_text(self) -> str:
        return "\n\n".join(text_of(message["content"]) for message in self.messages)

    def _copied_messages(self) -> Messages:
        """Return a chat that a wrapper may change. Only one with photos needs a deep copy."""
        if self.task.shows_photos:
            return copy.deepcopy(self.messages)
        return [dict(message) for message in self.messages]


def make_vector_env(num_envs: int, **arguments: Any) -> SyncVectorEnv:
    """Return `num_envs` envs that share one task, and reset in the step that ends an episode.

    Gymnasium's default autoreset would ignore every second action of a one-step episode.
    """
    first = GuessEnv(**arguments)

    def make() -> GuessEnv:
        return GuessEnv(first.task, first.split, first.render_mode)

    return SyncVectorEnv([make] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
