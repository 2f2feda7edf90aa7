"""What a task is: typed arguments, a function that loads examples and one that scores a reply."""

import copy
import hashlib
import inspect
import json
import os
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from guessgym.data.copies import fingerprint, short_hash
from guessgym.data.splits import in_bulk
from guessgym.errors import InputError, first_few, unknown, warn


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _joined_by_commas(value: object) -> object:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else value


def _parsed_if_text(value: object) -> object:
    return json.loads(value) if isinstance(value, str) else value


Messages = list[dict[str, Any]]  # a content is text, or a list of parts
PathText = Annotated[str, BeforeValidator(_path_as_text)]
CommaList = Annotated[str, BeforeValidator(_joined_by_commas)]
# verifiers' command line hands a list or a mapping over as JSON text.
MAY_BE_JSON = BeforeValidator(_parsed_if_text)
SPLITS = ("train", "eval")


def text_of(content: str | list[dict[str, Any]]) -> str:
    """Return the text of a message's content, without its photos."""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def continued(messages: Messages, reply: str, observation: object) -> Messages:
    """Return the chat with one more reply, and the observation that followed it."""
    turn: Messages = [
        {"role": "assistant", "content": reply},
        {"role": "user", "content": observation},
    ]
    return [*messages, *turn]


@dataclass(frozen=True, slots=True)
class Example:
    """One question. Examples that share a `group` come from one row and are not independent."""

    id: str
    text: str
    answer: str = ""  # empty in a task that has a reward and no labels
    level: str = "all"
    group: str = ""
    data: Any = None  # whatever else the task's scorer needs
    where: str = field(default="", compare=False)  # file and line, for messages
    position: int = field(default=0, compare=False)  # of its row in the data, counted from 1
    fingerprints: tuple[str, ...] = field(default=(), compare=False)  # see `fingerprints_of`

    @property
    def cluster(self) -> str:
        """The name that it shares with the examples that it is not independent of."""
        return self.group or self.id


def fingerprints_of(example: Example) -> tuple[str, ...]:
    """Return hashes of all that a model knows of the example once it has trained on its row.

    Two examples that share one are copies. By default there is one, that of the text.
    """
    return example.fingerprints or (fingerprint(example.text),)


def separate_copies(
    train: Iterable[Example], held_out: Iterable[Example]
) -> tuple[list[Example], list[Example]]:
    """Return the train examples that copy no held-out one, and those that do, with a warning."""
    in_eval = {each for example in held_out for each in fingerprints_of(example)}
    kept: list[Example] = []
    copies: list[Example] = []
    for example in train:
        side = kept if in_eval.isdisjoint(fingerprints_of(example)) else copies
        side.append(example)
    if copies:
        rows = dict.fromkeys(example.where or example.id for example in copies)
        warn(f"Removed {len(rows)} train rows whose text is also in eval: {first_few(rows, 3)}.")
    return kept, copies


def named_by_content(
    examples: Iterable[Example], content: Callable[[Example], str] = lambda example: example.text
) -> list[Example]:
    """Give the examples ids that do not depend on position, since `compare` pairs them by id."""
    counts = Counter[tuple[str, str]]()
    named = []
    for example in examples:
        name = short_hash(content(example))
        counts[name, example.level] += 1
        named.append(replace(example, id=f"{name}-{counts[name, example.level]}/{example.level}"))
    return named


class Score(NamedTuple):
    """What a reply earned, and the guess that was read from it."""

    reward: float
    metrics: dict[str, float]
    guess: str


class TaskConfig(BaseModel):
    """The base class of a task's arguments."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    system_prompt: str | None = Field(None, description="a system message before the prompt")


@cache
def _declares_system_prompt(config_class: type) -> bool:
    """Tell whether a task has its own `system_prompt` argument, which it then places itself."""
    own = (kind for kind in config_class.__mro__ if kind is not TaskConfig)
    return any("system_prompt" in inspect.get_annotations(kind) for kind in own)


ConfigT = TypeVar("ConfigT", bound=TaskConfig)


class Task(ABC, Generic[ConfigT]):
    """The base class of all tasks. Once loaded, a task does not change. See docs/own-task.md."""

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
    shows_its_work: ClassVar[bool] = False  # then the gold replies to train are its demos
    training_settings: ClassVar[Mapping[str, Any]] = {}  # defaults of `TrainConfig` that suit it

    def __init__(self, **arguments: Any) -> None:
        self.config = self.parse_arguments(arguments)
        with in_bulk():
            train, held_out = self.load()
        self._splits = {"train": train, "eval": held_out}

    @abstractmethod
    def load(self) -> tuple[list[Example], list[Example]]:
        """Return the train and eval examples."""

    @abstractmethod
    def judge(self, example: Example, reply: str) -> tuple[str, dict[str, float]]:
        """Return the guess read from any string, and its metrics. It is pure and never raises."""

    @classmethod
    def parse_arguments(cls, arguments: Mapping[str, Any]) -> ConfigT:
        """Validate the arguments, and raise an `InputError` that names the first bad one."""
        config_class: type[ConfigT] = cls.config_class
        for name in arguments:
            if name in config_class.model_fields:
                continue
            if name == "stable_split":
                raise InputError("Leave out the argument stable_split: every split is stable.")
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
        """Return the arguments that a training run adds to the user's."""
        return {}

    @property
    def choices(self) -> Sequence[str]:
        """The closed set of answers that training explores, if there is one."""
        return self.candidates or self.answer_grid

    def examples(self, split: str) -> list[Example]:
        """Return the examples of "train" or "eval"."""
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return self._splits[split]

    def with_examples(self, train: Sequence[Example], held_out: Sequence[Example]) -> Self:
        """Return a copy of the task that has these splits."""
        task = copy.copy(self)
        task._splits = {"train": list(train), "eval": list(held_out)}
        return task

    def without_listed_labels(self) -> Self:
        """Return a copy whose prompt does not list the labels, or the task itself if it must."""
        return self

    def score(self, example: Example, reply: str) -> Score:
        """Judge a reply, and weigh its metrics into a reward."""
        guess, metrics = self.judge(example, reply)
        reward = sum([weight * metrics[name] for name, weight in self.weights.items()])
        return Score(reward, metrics, guess)

    def messages(self, example: Example) -> Messages:
        """Return the example's prompt as a chat."""
        # Instructions come first, so that all prompts share them in the prefix tree.
        content = f"{self.instructions}\n\n{example.text}" if self.instructions else example.text
        return [*self._system_turn, {"role": "user", "content": content}]

    @property
    def _system_turn(self) -> Messages:
        text = self.config.system_prompt
        if not text or _declares_system_prompt(type(self.config)):
            return []
        if self.shows_photos:  # a data set of chats must hold one kind of content
            return [{"role": "system", "content": [{"type": "text", "text": text}]}]
        return [{"role": "system", "content": text}]

    def follow_up(self, example: Example, reply: str) -> tuple[Example, str] | None:
        """Return the example's next state and what the player is told, or None at the end."""
        return None

    def after(self, example: Example, replies: Sequence[str]) -> Example:
        """Return the example's state once `replies` have been followed up."""
        for reply in replies:
            followed = self.follow_up(example, reply)
            if followed is not None:
                example = followed[0]
        return example

    def reply(self, answer: str) -> str:
        """Return a well-formed reply that gives `answer`."""
        return f"<{self.answer_tag}>{answer}</{self.answer_tag}>"

    def gold_reply(self, example: Example) -> str:
        """Return a reply that earns the most."""
        return self.reply(example.answer)

    def blind_answers(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return plausible answers chosen without the label, for the warm-up and for chance."""
        return self.choices

    def blind_replies(self, example: Example, rng: random.Random) -> Sequence[str]:
        """Return well-formed replies that give the blind answers."""
        return [self.reply(answer) for answer in self.blind_answers(example, rng)]

    def fixed_openings(self) -> Mapping[str, Sequence[str]]:
        """Return baselines by name: replies that are made for the model before it must answer."""
        return {}

    def max_reward(self, example: Example) -> float:
        """Return what the gold reply should earn."""
        return sum(self.weights.values())

    def leak(self, example: Example) -> str | None:
        """Return the words in the example's text that give its answer away, if any do."""
        return None

    def flaw(self, example: Example) -> str | None:
        """Say what else is wrong with the example, for the audit to report."""
        return None

    def classical_baseline(self) -> tuple[str, list[str]] | None:
        """Return the name of a simple model to show in place of TF-IDF, and its eval answers."""
        return None

    def shown(self, example: Example) -> object:
        """Return all that a player could be shown of the example, in a form that JSON can hold."""
        return self.messages(example)

    def data_hash(self) -> str:
        """Return a SHA-256 of both splits' prompts, levels and answers."""
        digest = hashlib.sha256()
        for split in SPLITS:
            for example in self.examples(split):
                record = [split, self.shown(example), example.level, example.answer]
                digest.update(json.dumps(record).encode())
        return digest.hexdigest()
