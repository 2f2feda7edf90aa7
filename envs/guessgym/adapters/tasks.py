"""A `Task`, with or without wrappers around its env, as a game."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
from gymnasium.utils.env_checker import data_equivalence
from PIL import Image

from guessgym.data.images import data_url, image_part
from guessgym.env import GuessEnv
from guessgym.game import Case, Env, Game, numbers
from guessgym.task import Example, Messages, Task

NAMES_A_LABEL = "names_a_label"


class TaskGame(Game):
    task: Task[Any]
    hides_reasoning = False  # a task may pay for it

    def __init__(self, task: Task[Any], wrapped: Env | None = None) -> None:
        user: list[Env | None] = [None]
        super().__init__(lambda _: GuessEnv(task) if wrapped is None else _Shared(wrapped, user))
        self.task, self.task_class, self.wrapped = task, type(task).__name__, wrapped is not None
        self.arguments = task.config.model_dump(mode="json", exclude_unset=True)
        examples = task.examples("train") or task.examples("eval")
        self.labelled = any(example.answer for example in examples)
        known = set(task.weights)
        if examples and not {task.success_metric, task.format_metric} <= known:
            known |= set(task.judge(examples[0], "")[1])
        # A task with only a reward need not name either.
        self.success_metric = task.success_metric if task.success_metric in known else "success"
        self.format_metric = task.format_metric if task.format_metric in known else None
        self._labels = frozenset(task.candidates)
        self.candidates, self.moves = task.candidates, task.moves
        self.answer_replies = list(map(task.reply, task.choices))
        self.fixed_openings, self.answer_opening = task.fixed_openings(), f"<{task.answer_tag}>"
        self.one_turn = not task.moves and type(task).follow_up is Task.follow_up
        self.has_examples, self.shows_photos = True, task.shows_photos
        self.learns_from_labels = task.learns_from_labels and (self.labelled or bool(task.choices))
        self.training_settings = task.training_settings

    def size(self, split: str) -> int:
        return len(self.task.examples(split))

    def example(self, split: str, position: int) -> Example:
        return self.task.examples(split)[position]

    def reset(self, env: Env, case: Case) -> tuple[Any, dict[str, Any]]:
        varied = {} if case.text is None else {"text": case.text}
        return env.reset(options={"split": case.split, "index": case.position, **varied})

    def data_hash(self) -> str:
        return self.task.data_hash()

    def resolved_arguments(self) -> dict[str, Any]:
        return dict(self.task.config.model_dump(mode="json"))

    def gold_reply(self, example: Example) -> str:
        return self.task.gold_reply(example)

    def prompt_for(self, text: str) -> Messages:
        return self.task.messages(Example("", text))

    def leave_labels_out(self) -> None:
        if leave_out := getattr(self.task, "_leave_labels_out", None):
            leave_out()
            self.arguments = {"include_labels": False, **self.arguments}

    def random_replies(self, env: Env, rng: random.Random) -> Sequence[str]:
        example = env.state if isinstance(env, _Shared) else env.example  # type: ignore[attr-defined]
        return self.task.blind_replies(example, rng)

    def typed(self, text: str) -> str:
        if f"<{self.task.answer_tag}>" in text or not (self.format_metric or self.labelled):
            return text
        moves = (move for move in self.task.moves if move in text or f">{text.strip()}<" in move)
        return next(moves, self.task.reply(text))

    def messages(self, env: Env, observation: Any, info: Mapping[str, Any]) -> Messages | None:
        """A wrapper's change to `messages` wins over one to the observation."""
        own: Any = env.unwrapped
        chat = super().messages(env, observation, info)
        if chat and chat != own.messages:
            return chat
        if "index" not in info:  # a later turn, which is added to the chat as the player saw it
            return None
        if observation is own.observation or data_equivalence(
            observation, own.observation, exact=True
        ):
            return list(own.messages)
        if not (self.task.shows_photos and isinstance(observation, dict)):
            return None
        photo = image_part(data_url(Image.fromarray(observation["image"])))
        return [{"role": "user", "content": [{"type": "text", "text": observation["text"]}, photo]}]

    def metrics(self, info: Mapping[str, Any], reward: float, turns: int) -> dict[str, float]:
        metrics = numbers(info.get("metrics")) or dict.fromkeys(self.task.weights, 0.0)
        metrics.setdefault(self.success_metric, float(reward > 0))
        if self._labels:
            metrics[NAMES_A_LABEL] = float(info.get("guess") in self._labels)
        return metrics


class _Shared(gymnasium.Wrapper[Any, str, Any, str]):
    """One episode's view of an env that all share, as a user's wrappers may not be copied.

    If another episode has used the env meanwhile, this one is first played again up to here.
    """

    def __init__(self, env: Env, user: list[Env | None]) -> None:
        super().__init__(env)
        self._user = user

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._options, self._actions, self._user[0] = options, list[str](), self
        return self._noting(self.env.reset(options=options))

    def step(self, action: str) -> Any:
        if self._user[0] is not self:
            self._user[0] = self
            self.env.reset(options=self._options)
            for earlier in self._actions:
                self.env.step(earlier)
        self._actions.append(action)
        return self._noting(self.env.step(action))

    def _noting(self, result: Any) -> Any:
        self.state = self.env.unwrapped.example  # type: ignore[attr-defined]
        return result
