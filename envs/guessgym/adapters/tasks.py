"""A `Task`, with or without wrappers around its env, as a game."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsFloat, cast

import gymnasium
from gymnasium.utils.env_checker import data_equivalence
from PIL import Image

from guessgym.data.images import data_url, image_part
from guessgym.env import GuessEnv
from guessgym.game import Choices, Game, Labels, Rows, TrainingDefaults
from guessgym.metrics import numbers, success_by_reward
from guessgym.origin import Origin
from guessgym.pool import EnvPool
from guessgym.task import Example, Messages, Task
from guessgym.types import Case, Env, Info, Reply

NAMES_A_LABEL = "names_a_label"  # The metric of whether a guess is one of the candidates.


def task_game(task: Task[Any], wrapped: Env | None = None) -> "TaskGame":
    """Return the game of `task`. `wrapped` is its env inside the user's own wrappers."""
    train = task.examples("train")
    held_out = task.examples("eval")
    is_labelled = any(example.answer for example in train or held_out)
    metric_names = _metric_names(task, train or held_out)
    return TaskGame(
        envs=_envs(task, wrapped),
        origin=Origin(
            arguments=task.config.model_dump(mode="json", exclude_unset=True),
            default_arguments=task.config.model_dump(mode="json"),
            wrapped=wrapped is not None,
        ),
        one_turn=not task.moves and type(task).follow_up is Task.follow_up,
        # A task with only a reward need not name either metric.
        success_metric=task.success_metric if task.success_metric in metric_names else "success",
        format_metric=task.format_metric if task.format_metric in metric_names else None,
        task=task,
        wrapped=wrapped,
        rows=Rows(train, held_out, "photo" if task.shows_photos else "text"),
        labels=Labels(task.gold_reply) if is_labelled else None,
        choices=Choices(
            candidates=task.candidates,
            answers=[task.reply(answer) for answer in task.choices],
            moves=task.moves,
            fixed_openings=task.fixed_openings(),
        ),
        training=TrainingDefaults(
            for_labels=task.learns_from_labels and (is_labelled or bool(task.choices)),
            settings=task.training_settings,
        ),
    )


def _metric_names(task: Task[Any], examples: Sequence[Example]) -> set[str]:
    """Return the task's metrics. One without a weight shows only when a reply is judged."""
    names = set(task.weights)
    if examples and not {task.success_metric, task.format_metric} <= names:
        _, metrics = task.judge(examples[0], "")
        names |= set(metrics)
    return names


def _envs(task: Task[Any], wrapped: Env | None) -> EnvPool:
    if wrapped is None:
        return EnvPool(lambda split: GuessEnv(task))
    shared = _SharedEnv(wrapped)
    return EnvPool(lambda split: _ViewOfSharedEnv(shared, task))


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskGame(Game):
    """Its envs are `GuessEnv`s, and a case is the index of an example."""

    task: Task[Any]
    wrapped: Env | None

    def with_rows(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        task = self.task.with_examples(train, held_out)
        return replace(
            super().with_rows(train, held_out), task=task, envs=_envs(task, self.wrapped)
        )

    def data_hash(self) -> str:
        return self.task.data_hash()

    def prompt_for(self, text: str) -> Messages:
        return self.task.messages(Example("", text))

    def reset(self, env: Env, case: Case) -> tuple[object, dict[str, Any]]:
        options = {"split": case.split, "index": case.position}
        if case.text is not None:
            options["text"] = case.text
        return env.reset(options=options)

    def text_for_env(self, reply: Reply) -> str:
        """Return the whole reply, since a task may pay for reasoning."""
        return reply.text

    def messages(self, env: Env, observation: object, info: Info) -> Messages | None:
        """Return the chat as the wrappers left it. A change to `messages` wins over others."""
        inner = cast(GuessEnv, env.unwrapped)
        chat = super().messages(env, observation, info)
        if chat and chat != inner.messages:
            return chat
        if "index" not in info:  # It is a later turn, which is added to the chat as it was seen.
            return None
        if observation is inner.observation:
            return list(inner.messages)
        if data_equivalence(observation, inner.observation, exact=True):
            return list(inner.messages)
        if self.task.shows_photos and isinstance(observation, dict):
            text = {"type": "text", "text": observation["text"]}
            photo = image_part(data_url(Image.fromarray(observation["image"])))
            return [{"role": "user", "content": [text, photo]}]
        return None

    def metrics(self, info: Info, reward: float, turns: int) -> dict[str, float]:
        metrics = numbers(info.get("metrics"))
        if not metrics:  # The episode was ended before the task could score it.
            metrics = dict.fromkeys(self.task.weights, 0.0)
        if self.success_metric not in metrics:
            by_reward = success_by_reward(reward)
            metrics[self.success_metric] = by_reward.pop("success")
            metrics |= by_reward
        if self.choices.candidates:
            metrics[NAMES_A_LABEL] = float(info.get("guess") in self.choices.candidates)
        return metrics

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        example = cast(GuessEnv | _ViewOfSharedEnv, env).example
        assert example, "The env has been reset."
        return self.task.blind_replies(example, rng)

    def typed(self, text: str) -> str:
        """Put the answer tag around a bare answer, or complete a move."""
        uses_tags = self.format_metric or self.labels
        if not uses_tags or f"<{self.task.answer_tag}>" in text:
            return text
        for move in self.task.moves:
            if move in text or f">{text.strip()}<" in move:
                return move
        return self.task.reply(text)


@dataclass
class _SharedEnv:
    """All episodes share this one env, since a user's wrappers may not be copied."""

    env: Env
    user: "_ViewOfSharedEnv | None" = None  # The env is in the state that this view left it in.


class _ViewOfSharedEnv(gymnasium.Wrapper[Any, str, Any, str]):
    """One episode's view. If another has used the env meanwhile, it is played again up to here."""

    def __init__(self, shared: _SharedEnv, task: Task[Any]) -> None:
        super().__init__(shared.env)
        self._shared = shared
        self._inner = cast(GuessEnv, shared.env.unwrapped)
        self._task = task
        self._options: dict[str, Any] | None = None
        self._actions: list[str] = []
        self.example: Example | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._options = options
        self._actions = []
        result = self._restart()
        self.example = self._inner.example
        return result

    def step(self, action: str) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._shared.user is not self:
            self._restart()
            for earlier in self._actions:
                self.env.step(earlier)
        self._actions.append(action)
        result = self.env.step(action)
        self.example = self._inner.example
        return result

    def close(self) -> None:
        """Leave the env open, since it is the user's."""

    def _restart(self) -> tuple[Any, dict[str, Any]]:
        """Reset the env to this view's example. The game's splits may differ from the env's."""
        self._shared.user = self
        own_task = self._inner.task
        self._inner.task = self._task
        try:
            return self.env.reset(options=self._options)
        finally:
            self._inner.task = own_task
