"""A held-out episode as the report shows it, with what was expected beside what the model gave."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

from guessgym.calls import Message, arguments_of, calls_of, read_chat
from guessgym.errors import InputError
from guessgym.rewards.calls import CallsReward
from guessgym.rollouts import Rollout
from guessgym.task import Messages


class Line(NamedTuple):
    """A line of an answer or of a reply."""

    text: str
    differs: bool = False  # The other side has no such line here.


@dataclass(frozen=True)
class ShownEpisode:
    """Its `expected` and `actual` are empty where the transcript says all."""

    rollout: Rollout
    outcome: str
    is_good: bool
    transcript: Messages  # Without the reply that `actual` shows.
    expected: Sequence[Line] = ()
    actual: Sequence[Line] = ()


def shown_episode(rollout: Rollout, headline: str, mean_reward: float) -> ShownEpisode:
    """Lay an episode out. Under a graded reward, a good one is one that reaches the mean."""
    if headline == "reward":
        is_good = round(rollout.reward - mean_reward, 9) >= 0
        outcome = "" if is_good else "Below the mean"
    else:
        is_good = rollout.value(headline) >= 1
        outcome = "Right" if is_good else "Wrong"

    transcript = rollout.transcript
    if transcript and not rollout.answer:
        return ShownEpisode(rollout, outcome, is_good, transcript)

    reply: Message = {"role": "assistant", "content": rollout.reply}
    if transcript and transcript[-1]["role"] == "assistant":
        reply = transcript[-1]
        transcript = transcript[:-1]
    expected, actual = _sides(rollout, reply)
    if headline != "reward" and is_good:  # Its reward has accepted any difference, as of 1 and 1.0.
        expected = [Line(line.text) for line in expected]
        actual = [Line(line.text) for line in actual]
    return ShownEpisode(rollout, outcome, is_good, transcript, expected, actual)


def _sides(rollout: Rollout, reply: Message) -> tuple[list[Line], list[Line]]:
    """Return the answer and the reply. Calls and JSON get a line for each field."""
    wanted_calls = _expected_calls(rollout)
    if wanted_calls or calls_of(reply):
        expected = _call_lines(wanted_calls) or _text_lines(rollout.answer)
        actual = _call_lines(calls_of(reply)) or _text_lines(reply["content"])
        return _with_differences(expected, actual)

    expected = _json_lines(rollout.answer)
    actual = _json_lines(reply["content"])
    if expected and actual:
        return _with_differences(expected, actual)
    # A text is not compared: a tag or a query differs from its answer even when it is right.
    return _unmarked(rollout.answer), _unmarked(reply["content"])


def _expected_calls(rollout: Rollout) -> list[Message]:
    """Return the calls in an answer, which holds them as a JSON list of names and arguments."""
    if not rollout.has(CallsReward.name):  # Other JSON with a "name" would pass for a call.
        return []
    try:
        calls = json.loads(rollout.answer)
        if not isinstance(calls, list):
            return []
        [message] = read_chat([{"role": "assistant", "tool_calls": calls}], rollout.id)
    except (InputError, ValueError, RecursionError):  # The answer is a text.
        return []
    return calls_of(message)


def _call_lines(calls: Sequence[Message]) -> list[str]:
    """Write calls and their arguments in alphabetical order, since their order is free."""
    written = []
    for call in calls:
        arguments = arguments_of(call)
        if arguments is None:
            inside = [call["function"]["arguments"]]
        else:
            inside = [f"{name}={_as_json(arguments[name])}" for name in sorted(arguments)]
        written.append([f"{call['function']['name']}(", *(f"  {line}" for line in inside), ")"])
    return [line for lines in sorted(written) for line in lines]


def _json_lines(text: str) -> list[str]:
    """Return a JSON object or list with a line for each field, and nothing for any other text."""
    try:
        value = json.loads(text)
        if isinstance(value, dict | list):
            return _as_json(value, indent=2).split("\n")
    except (ValueError, RecursionError):
        pass
    return []


def _as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True, indent=indent)


def _text_lines(text: str) -> list[str]:
    return [text] if text.strip() else []


def _unmarked(text: str) -> list[Line]:
    return [Line(line) for line in _text_lines(text)]


def _with_differences(expected: list[str], actual: list[str]) -> tuple[list[Line], list[Line]]:
    """Mark the lines of each side that the other lacks. A comma at the end does not count."""
    matcher = SequenceMatcher(
        a=[line.removesuffix(",") for line in expected],
        b=[line.removesuffix(",") for line in actual],
    )
    left: list[Line] = []
    right: list[Line] = []
    for change, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        differs = change != "equal"
        left += [Line(line, differs) for line in expected[left_start:left_end]]
        right += [Line(line, differs) for line in actual[right_start:right_end]]
    return left, right
