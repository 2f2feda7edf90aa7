"""The reward `calls`: the reply makes the answer's tool calls, in any order. None is run."""

import json
from collections.abc import Sequence

from guessgym.calls import Message, arguments_of, calls_of, tool_call
from guessgym.errors import InputError, unknown
from guessgym.rewards.json_fields import share_of_right_fields
from guessgym.rewards.reward import AnswerReward, Attempt
from guessgym.task import Example
from guessgym.tools.protocol import name_of
from guessgym.types import ToolSchema

_CREDIT_FOR_NAME = 0.5  # the rest of a call's credit is for its arguments
_CALL_FIELDS = {"id", "type", "name", "arguments"}


class CallsReward(AnswerReward):
    """Gives the mean credit of the calls. A missing or an extra call counts as one with none."""

    name = "calls"
    runs_tools = False

    def check_job(self, examples: Sequence[Example], tools: Sequence[ToolSchema]) -> None:
        """Refuse answers whose calls cannot be read, or cannot be made with these tools."""
        if not tools:
            raise InputError("The reward calls needs --tools, such as tools.json.")
        super().check_job(examples, tools)
        names = [name_of(tool) for tool in tools]
        has_calls = False
        for example in examples:
            for call in answers_calls(example):
                has_calls = True
                name = call["function"]["name"]
                if name not in names:
                    raise InputError(f"{example.where}: {unknown('tool', name, names)}")
        if not has_calls:  # as when they are written as Python, and so were taken for plain text
            raise InputError(
                "The reward calls found no call in any answer. "
                'Write them as [{"name": "price", "arguments": {"item": "lamp"}}].'
            )

    def answer_is_reply(self, example: Example) -> bool:
        """Return False, since a model writes calls in a format of its own."""
        return False

    def score(self, attempt: Attempt) -> float:
        """Return the credit for the calls in the first reply."""
        wanted = answers_calls(attempt.example)
        given = calls_of(attempt.completion[0])
        if not wanted:
            return float(not given and bool(attempt.reply))  # silence is no way to decline
        return _credit_of_best_pairs(given, wanted) / max(len(given), len(wanted))


def answers_calls(example: Example) -> list[Message]:
    """Read an answer that is a call, an assistant's message, a list of either, or plain text."""
    text = example.answer.strip()
    if not text.startswith(("{", "[")):
        return []
    try:
        answer = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{example.where}: the answer's calls are not JSON ({error}).") from None
    written: list[object] = []
    for entry in answer if isinstance(answer, list) else [answer]:
        is_message = isinstance(entry, dict) and ("role" in entry or "tool_calls" in entry)
        written += calls_of(entry) if is_message else [entry]
    return [_read_call(entry, example.where) for entry in written]


def _read_call(written: object, where: str) -> Message:
    function = written.get("function", written) if isinstance(written, dict) else None
    if isinstance(function, dict) and function.get("name") and function.keys() <= _CALL_FIELDS:
        call = tool_call(0, 0, function["name"], function.get("arguments"))
        if arguments_of(call) is not None:
            return call
    raise InputError(
        f'{where}: a call in the answer must have a "name" and an object as "arguments". '
        f"It is {json.dumps(written, ensure_ascii=False):.80}"
    )


def _credit_of_best_pairs(given: Sequence[Message], wanted: Sequence[Message]) -> float:
    """Pair the calls off, the most alike first, and add up the pairs' credit."""
    pairs = [
        (_credit(given_call, wanted_call), given_number, wanted_number)
        for given_number, given_call in enumerate(given)
        for wanted_number, wanted_call in enumerate(wanted)
    ]
    paired_given = set()
    paired_wanted = set()
    total = 0.0
    for credit, given_number, wanted_number in sorted(pairs, reverse=True):
        if given_number not in paired_given and wanted_number not in paired_wanted:
            paired_given.add(given_number)
            paired_wanted.add(wanted_number)
            total += credit
    return total


def _credit(given: Message, wanted: Message) -> float:
    arguments = arguments_of(given)
    if arguments is None or given["function"]["name"] != wanted["function"]["name"]:
        return 0.0
    try:
        share = share_of_right_fields(arguments, arguments_of(wanted))
    except RecursionError:
        return 0.0
    return _CREDIT_FOR_NAME + (1 - _CREDIT_FOR_NAME) * share
