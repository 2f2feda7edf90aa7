"""What follows from a job's answers: its reward if none is named, and the replies to teach."""

import json
from collections.abc import Sequence

from guessgym.calls import Message, calls_of
from guessgym.errors import InputError
from guessgym.replies import split_reasoning
from guessgym.rewards.calls import CallsReward
from guessgym.rewards.exact import ExactReward
from guessgym.rewards.json_fields import JsonReward, parse_json
from guessgym.rewards.reward import Reward
from guessgym.task import Example
from guessgym.tools.fitting import Schema, in_schema_order, misfit

REPLY_REWARDS = (CallsReward, JsonReward, ExactReward)  # They want the answer itself as the reply.


def reward_for(examples: Sequence[Example], schema: Schema | None) -> Reward:
    """Return `calls` if any answer has a call, `json` if the answers are JSON, and else `exact`."""
    for example in examples:
        if not example.answer.strip():
            raise InputError(
                f"{example.where}: without --reward, a row needs a turn of the assistant, or an "
                "`answer`. Or name a reward, as in --reward checks.py:correct."
            )
    if any(calls_of(message) for example in examples for message in example.data.completion):
        return CallsReward()
    # A few broken answers must not change the reward. That of JSON refuses them by their line.
    structured = [example for example in examples if _is_structure(example.answer)]
    if schema is not None or len(structured) > len(examples) / 2:
        return JsonReward()
    return ExactReward()


def as_taught_json(text: str, schema: Schema | None) -> str:
    """Return JSON with the usual spaces, and its keys in the schema's order. Other text stays."""
    try:
        value = parse_json(text)
    except (ValueError, RecursionError):
        return text
    return json.dumps(in_schema_order(value, schema or {}), ensure_ascii=False)


def misfit_of_reply(message: Message, schema: Schema | None) -> str | None:
    """Return how a reply that calls no tool breaks the schema, or None if it does not."""
    if schema is None or calls_of(message):
        return None
    visible, _ = split_reasoning(message["content"])
    try:
        value = parse_json(visible)
    except (ValueError, RecursionError):
        return "it is not JSON"
    return misfit(value, schema)


def _is_structure(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict | list)
    except (ValueError, RecursionError):
        return False
