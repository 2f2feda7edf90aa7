"""The reward `calls`: the reply makes the answer's tool calls, in any order. None is run."""

from collections.abc import Sequence

from guessgym.calls import Message, arguments_of, calls_of
from guessgym.errors import InputError
from guessgym.rewards.json_fields import share_of_right_fields
from guessgym.rewards.reward import AnswerReward, Attempt
from guessgym.task import Example
from guessgym.tools.fitting import check_calls
from guessgym.types import ToolSchema

NO_CALLS = "[]"  # an answer that any text is right for
_CREDIT_FOR_NAME = 0.5  # the rest of a call's credit is for its arguments


class CallsReward(AnswerReward):
    """Gives the mean credit of the calls. A missing or an extra call counts as one with none."""

    name = "calls"
    runs_tools = False

    def check_job(self, examples: Sequence[Example], tools: Sequence[ToolSchema]) -> None:
        """Refuse answers whose calls cannot be read, or cannot be made with these tools."""
        if not tools and not any(example.data.tools for example in examples):
            raise InputError("The reward calls needs --tools, such as tools.json.")
        super().check_job(examples, tools)
        for example in examples:
            check_calls(example.data.completion[0], example.data.tools or tools, example.where)
        # Calls that are written as Python are taken for plain text.
        if not any(map(answers_calls, examples)):
            raise InputError(
                "The reward calls found no call in any answer. "
                'Write them as [{"name": "price", "arguments": {"item": "lamp"}}].'
            )

    def check_answer(self, example: Example) -> None:
        """Refuse a column's answer that looks like calls, but is none."""
        text = example.answer.strip()
        if example.data.is_from_chat or answers_calls(example) or text == NO_CALLS:
            return
        if text.startswith(("{", "[")):
            raise InputError(
                f'{example.where}: a call in the answer must be JSON, with a "name" and an object '
                f'as "arguments". It is {text:.80}'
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
    """Return the calls that the example's answer makes, which may be none."""
    return calls_of(example.data.completion[0])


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
