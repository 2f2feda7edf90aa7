"""A job's episode as an env: the model calls tools until it replies without a call."""

from collections.abc import Callable
from typing import Any

import gymnasium

from guessgym.calls import Message, calls_of, tool_result
from guessgym.task import Messages
from guessgym.tools.toolbox import Outcome, Session
from guessgym.types import Reply


class Conversation(gymnasium.Env[str, Reply]):
    """A step only begins its calls, so that those of all episodes wait side by side."""

    def __init__(self, runs_tools: bool) -> None:
        self._runs_tools = runs_tools

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[str, dict[str, Any]]:
        """Begin an episode with the `prompt`, `session` and `max_turns` in `options`."""
        self.prompt: Messages = options["prompt"]
        self.session: Session = options["session"]
        self.token_ids: list[int] = []  # of a local model's replies
        self.outcomes: list[Outcome] = []
        self._turns_left: int = options["max_turns"]
        self._completion: Messages = []
        self._running_calls: list[Message] = []
        self._wait: Callable[[], list[Outcome]] = list
        return "", {}

    def step(self, action: Reply) -> tuple[str, float, bool, bool, dict[str, Any]]:
        """Take a reply and begin its calls. Rewards come later, for a whole batch."""
        message = action.as_message()
        calls = calls_of(message)
        self._completion.append(message)
        self._turns_left -= 1
        if action.sampled:
            self.token_ids += action.sampled[1]
        if not self._runs_tools:
            self.outcomes += [self.session.check(call) for call in calls]
        elif self._turns_left > 0:  # else nobody would read the results
            self._running_calls = calls
            self._wait = self.session.begin(calls)
        terminated = not calls or not self._runs_tools
        return "", 0.0, terminated, False, {}

    def completion(self) -> Messages:
        """Wait for any running calls, and return all that has followed the prompt."""
        calls = self._running_calls
        if calls:
            self._running_calls = []  # first, so that they do not run again after an error
            for call, outcome in zip(calls, self._wait(), strict=True):
                self.outcomes.append(outcome)
                self._completion.append(tool_result(call, outcome.content))
        return self._completion
