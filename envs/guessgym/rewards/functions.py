"""A user's reward function in TRL's form: it gets a whole batch, by keyword."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from guessgym.background import in_background
from guessgym.calls import Message, with_objects
from guessgym.errors import ENV_FAILED, InputError
from guessgym.exits import exit_as_error
from guessgym.rewards.reward import Attempt, Batch, Reward, Values
from guessgym.signatures import accepted_by, required_names
from guessgym.task import Messages

# Training squares rewards and the gradients that they scale, in float32, which ends at 3e38.
MAX_REWARD = 1e12
_KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MESSAGE_FIELDS = ("role", "content", "name", "tool_calls")


class FunctionReward(Reward):
    """A plain or async function that returns a number or None for each completion."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        with_tools: bool = False,
        with_environments: bool = False,
    ) -> None:
        self.name = name
        self._function = function
        self._with_tools = with_tools
        self._with_environments = with_environments
        offered = (*_KEYWORDS, "environments") if with_environments else _KEYWORDS
        self.needed_columns = [name for name in required_names(function) if name not in offered]

    def begin(self, batch: Batch) -> Callable[[], Values]:
        """Call the function. If it is async, it goes on beside the other rewards."""
        keywords = accepted_by(self._function, self._keywords(batch))
        # A plain function stays on this thread, since math_verify's signals need the main one.
        with self._naming_errors(batch):
            returned = self._function(**keywords)
        running = in_background(returned) if inspect.isawaitable(returned) else None

        def values() -> Values:
            with self._naming_errors(batch):
                return self._checked(running.result() if running else returned, batch.attempts)

        return values

    def _keywords(self, batch: Batch) -> dict[str, object]:
        """Return all that TRL would offer. The data is a copy, since the function may change it."""
        attempts = batch.attempts
        rows = [attempt.example.data.columns for attempt in attempts]
        column_names = dict.fromkeys(name for row in rows for name in row)
        data: dict[str, object] = {name: [row.get(name) for row in rows] for name in column_names}
        data["prompts"] = [self._as_trl(each, each.example.data.prompt) for each in attempts]
        data["completions"] = [self._as_trl(each, each.completion) for each in attempts]
        ids = [attempt.ids for attempt in attempts]
        data["completion_ids"] = ids if any(ids) else None

        keywords = copy.deepcopy(data)
        keywords["trainer_state"] = batch.trainer_state
        keywords["log_metric"] = lambda name, value: batch.metrics[name].append(float(value))
        keywords["log_extra"] = lambda column, values: batch.extra[column].extend(values)
        if self._with_environments:
            keywords["environments"] = [attempt.environment for attempt in attempts]
        return keywords

    def _as_trl(self, attempt: Attempt, messages: Messages) -> Messages | str:
        """Return a prompt or a completion as a chat, or as text where the job is only text."""
        if attempt.example.data.is_chat or self._with_tools:
            return [_trl_message(message) for message in messages]
        return str(messages[-1]["content"])

    def _checked(self, returned: Any, attempts: Sequence[Attempt]) -> Values:
        """Return the function's result as floats, or refuse it."""
        values = list(returned) if _is_list_like(returned) else None
        if values is None or len(values) != len(attempts):
            gave = f"one {type(returned).__name__}" if values is None else f"{len(values)} rewards"
            raise InputError(
                f"The reward {self.name} gave {gave} for {len(attempts)} completions. "
                "It must return a list with one for each."
            )
        numbers: Values = []
        for value, attempt in zip(values, attempts, strict=True):
            number = None if value is None else _as_float(value)
            if number is not None and not abs(number) <= MAX_REWARD:
                raise InputError(
                    f"{attempt.example.where}: the reward {self.name} gave {value!r:.80}, "
                    f"not None or a number between -{MAX_REWARD:g} and {MAX_REWARD:g}."
                )
            numbers.append(number)
        return numbers

    @contextmanager
    def _naming_errors(self, batch: Batch) -> Iterator[None]:
        """Let the function's error go on, with a note that says where it came from."""
        try:
            with exit_as_error(f"The reward {self.name}"):
                yield
        except InputError as error:
            error.add_note(f"{ENV_FAILED}.")
            raise
        except Exception as error:
            where = batch.attempts[0].example.where
            error.add_note(f"{ENV_FAILED} in the reward {self.name}, on a batch from {where}.")
            raise


def own_reward(class_name: str) -> FunctionReward:
    """Return the reward that asks each episode's instance for its `get_reward()`."""

    async def awaited(values: Sequence[object]) -> list[object]:
        return [await value if inspect.isawaitable(value) else value for value in values]

    def get_rewards(environments: Sequence[Any]) -> object:
        values = [environment.get_reward() for environment in environments]
        return awaited(values) if any(map(inspect.isawaitable, values)) else values

    return FunctionReward(class_name, get_rewards, with_tools=True, with_environments=True)


def _trl_message(message: Message) -> Message:
    return {key: value for key, value in with_objects(message).items() if key in _MESSAGE_FIELDS}


def _is_list_like(value: object) -> bool:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return False
    return getattr(value, "ndim", 1) > 0


def _as_float(value: Any) -> float:
    """Return a number as a float, and anything else as NaN."""
    is_scalar = getattr(value, "ndim", 0) == 0
    if isinstance(value, str) or not hasattr(value, "__float__") or not is_scalar:
        return math.nan
    try:
        return float(value)
    except OverflowError:
        return math.inf
