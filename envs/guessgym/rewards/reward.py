"""What every reward of a job offers, and what it is given."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from guessgym.calls import calls_of
from guessgym.errors import InputError
from guessgym.task import Example, Messages, text_of
from guessgym.types import ToolSchema

Values = list[float | None]  # one for each attempt; None where the reward has no opinion


class Attempt(NamedTuple):
    """A finished episode, as rewards see it."""

    example: Example
    completion: Messages  # all that followed the prompt
    ids: list[int] | None = None  # the tokens of a local model's replies
    environment: object = None  # the episode's instance, if the tools are a class

    @property
    def reply(self) -> str:
        """The model's final reply, which is empty if the episode ended while it called tools."""
        last = self.completion[-1]
        if last["role"] != "assistant" or calls_of(last):
            return ""
        return text_of(last["content"] or "").strip()


@dataclass
class Batch:
    """The attempts that are scored together, and what rewards log about them."""

    attempts: Sequence[Attempt]
    trainer_state: object
    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    extra: defaultdict[str, list[object]] = field(default_factory=lambda: defaultdict(list))


class Reward(ABC):
    """Scores attempts. A value of at least 1 is a success."""

    name: str
    needed_columns: Sequence[str] = ()
    system_prompt = ""  # for rows that have none
    runs_tools = True  # if not, an episode ends at its first reply
    is_graded = True  # if not, a value between 0 and 1 is partial credit for a failure
    is_required = False  # if so, an episode that it does not score is left out

    @abstractmethod
    def begin(self, batch: Batch) -> Callable[[], Values]:
        """Start scoring, and return the function that waits for the values."""

    def check_job(  # noqa: B027
        self, examples: Sequence[Example], tools: Sequence[ToolSchema]
    ) -> None:
        """Raise `InputError` if this reward cannot score a job with these rows and tools."""

    def answer_is_reply(self, example: Example) -> bool:
        """Return whether the row's answer is the text that a model should reply."""
        return True

    def close(self) -> None:  # noqa: B027
        """Release what the reward holds. It may be used again afterwards."""


class AnswerReward(Reward):
    """Compares each attempt with its row's answer, and gives 1 only if it is wholly right."""

    is_graded = False

    @abstractmethod
    def score(self, attempt: Attempt) -> float:
        """Return a value from 0 to 1."""

    def begin(self, batch: Batch) -> Callable[[], Values]:
        """Return the function that scores the attempts one by one."""
        return lambda: [self.score(attempt) for attempt in batch.attempts]

    def check_job(self, examples: Sequence[Example], tools: Sequence[ToolSchema]) -> None:
        """Refuse a row whose answer is missing or of no use."""
        for example in examples:
            if not example.answer.strip():
                raise InputError(f"{example.where}: the reward {self.name} needs an `answer`.")
            self.check_answer(example)

    def check_answer(self, example: Example) -> None:
        """Raise `InputError` if the row's answer is not in this reward's form."""
