"""What a task is: typed arguments, a function that loads examples and one that scores a reply."""

import hashlib
import inspect
import json
import os
import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from guessgym.data.splits import in_bulk
from guessgym.errors import InputError, unknown

Messages = list[dict[str, Any]]  # a content is text, or a list of parts
PathText = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]
CommaList = Annotated[
    str, BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list | tuple) else v)
]
SPLITS = ("train", "eval")


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def continued(messages: Messages, reply: str, observation: Any) -> Messages:
    turn = [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
    return [*messages, *turn]


@dataclass(frozen=True, slots=True)
class Example:
    """One question. Examples that share a `group` come from one row and are not independent."""

    id: str
    text: str
    answer: str = ""  # none, in a task with a reward and no labels
    level: str = "all"
    group: str = ""
    data: Any = None  # whatever else the task's scorer needs
    where: str = field(default="", compare=False)  # file and line, for messages

    @property
    def cluster(self) -> str:
        return self.group or self.id


class Score(NamedTuple):
    reward: float
    metrics: dict[str, float]
    guess: str


class TaskConfig(BaseModel):
    """Base of a task's arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    system_prompt: str | None = Field(None, description="a system message before the prompt")


@cache
def _declares_system_prompt(config_class: type) -> bool:
    """A task that has such an argument of its own also places it itself."""
    own = (kind for kind in config_class.__mro__ if kind is not TaskConfig)
    return any("system_prompt" in inspect.get_annotations(kind) for kind in own)


ConfigT = TypeVar("ConfigT", bound=TaskConfig)


class Task(ABC, Generic[ConfigT]):
    """Base of all tasks; docs/own-task.md walks through one."""

    config_class: type[ConfigT] = TaskConfig  # type: ignore[assignment]
    weights: Mapping[str, float]  # metric name to its weight in the reward
    success_metric: str = "exact_match"  # unweighted, in [0, 1]
    format_metric: str = "format_reward"
    answer_tag: str = "answer"
    instructions: str = ""
    candidates: Sequence[str] = ()
    answer_grid: Sequence[str] = ()  # where the answer is a number: the values that training tries
    moves: Sequence[str] = ()  # replies after which `follow_up` may go on
    shows_photos: ClassVar[bool] = False  # then an example's text is only its photo's path
    natural_leak_share: float = 0.0  # of examples that may name their answer and pass an audit
    set_aside: Sequence[Example] = ()  # kept out of train, but still audited for contradictions
    eval_size_argument: str = ""  # the one to raise for more eval examples, if one would help
    verifiers_id: str = ""  # as shown to users; by default the module's name with dashes
    # Defaults that the Gymnasium id brings and the verifiers id does not.
    gymnasium_defaults: ClassVar[Mapping[str, Any]] = {}
    learns_from_labels: ClassVar[bool] = True  # if it has any; false gives it plain GRPO
    training_settings: ClassVar[Mapping[str, Any]] = {}  # defaults of `TrainConfig` that suit it

    def __init__(self, **arguments: Any) -> None:
        self.config = self.parse_arguments(arguments)
        with in_bulk():
            self._splits = dict(zip(SPLITS, self.load(), strict=True))

    @abstractmethod
    def load(self) -> tuple[list[Example], list[Example]]:
        """The train and eval examples."""

    @abstractmethod
    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """The guess read from any string, and its metrics. Must be pure and must not raise."""

    @classmethod
    def parse_arguments(cls, arguments: Mapping[str, Any]) -> ConfigT:
        config_class: type[ConfigT] = cls.config_class
        for name in arguments:
            if name not in config_class.model_fields:
                raise unknown("argument", name, config_class.model_fields)
        try:
            return config_class(**arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            cause = problem["msg"].removeprefix("Value error, ")
            if problem["loc"]:
                cause = f"Argument {problem['loc'][0]}={problem['input']!r}: {cause}"
            raise InputError(cause) from None

    @classmethod
    def training_defaults(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments that a training run adds to the user's."""
        return {}

    @property
    def choices(self) -> Sequence[str]:
        """The closed set of answers that training explores, if there is one."""
        return self.candidates or self.answer_grid

    def examples(self, split: str) -> list[Example]:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return self._splits[split]

    def score(self, example: Example, reply: str) -> Score:
        guess, metrics = self.judge(example, reply)
        reward = sum([weight * metrics[name] for name, weight in self.weights.items()])
        return Score(reward, metrics, guess)

    def messages(self, example: Example) -> Messages:
        # Instructions come first, so that all prompts share them in the prefix tree.
        content = f"{self.instructions}\n\n{example.text}" if self.instructions else example.text
        return [*self._system_turn, {"role": "user", "content": content}]

    @property
    def _system_turn(self) -> Messages:
        text = self.config.system_prompt
        if not text or _declares_system_prompt(type(self.config)):
            return []
        # A data set of chats must hold one kind of content.
        parts = [{"type": "text", "text": text}]
        return [{"role": "system", "content": parts if self.shows_photos else text}]

    def follow_up(self, example: Example, reply: str) -> tuple[Example, str] | None:
        """The example's next state and what the player is told, or None if `reply` is the last."""
        return None

    def after(self, example: Example, replies: Sequence[str]) -> Example:
        """The example's state once `replies` have been followed up."""
        for reply in replies:
            example = (self.follow_up(example, reply) or (example,))[0]
        return example

    def reply(self, answer: str) -> str:
        """A well-formed reply that gives `answer`."""
        return f"<{self.answer_tag}>{answer}</{self.answer_tag}>"

    def gold_reply(self, example: Example) -> str:
        return self.reply(example.answer)

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Plausible answers chosen without the label, for the format warm-up and for chance."""
        return self.choices

    def blind_replies(self, example: Example, rng: random.Random) -> Sequence[str]:
        return [self.reply(answer) for answer in self.blind_answers(example, rng)]

    def fixed_openings(self) -> Mapping[str, Sequence[str]]:
        """Baselines by name: replies that are made for the model, before it must answer."""
        return {}

    def max_reward(self, example: Example) -> float:
        return sum(self.weights.values())

    def leak(self, example: Example) -> str | None:
        """Words in the example's text that give its answer away."""
        return None

    def flaw(self, example: Example) -> str | None:
        """What else is wrong with the example, for the audit to report."""
        return None

    def classical_baseline(self) -> tuple[str, list[str]] | None:
        """The name of a simple model to show in place of TF-IDF, and its answers on eval."""
        return None

    def shown(self, example: Example) -> Any:
        """All that a player could be shown of the example, in a form that JSON can hold."""
        return self.messages(example)

    def data_hash(self) -> str:
        """A SHA-256 of both splits' prompts, levels and answers."""
        digest = hashlib.sha256()
        for split in SPLITS:
            for example in self.examples(split):
                record = [split, self.shown(example), example.level, example.answer]
                digest.update(json.dumps(record).encode())
        return digest.hexdigest()
