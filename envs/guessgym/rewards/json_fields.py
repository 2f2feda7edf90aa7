"""The reward `json`: the reply is the answer's JSON, with credit for each right field."""

import json
from collections.abc import Iterator

from guessgym.errors import InputError
from guessgym.rewards.reward import AnswerReward, Attempt
from guessgym.task import Example

FieldPath = tuple[str | int, ...]  # the keys and list positions that lead to a field


class JsonReward(AnswerReward):
    """Gives the share of right fields, among those that either side has."""

    name = "json"

    def check_answer(self, example: Example) -> None:
        """Refuse an answer that is not JSON."""
        try:
            parse_json(example.answer)
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{example.where}: the reward json needs an answer that is JSON ({error})."
            ) from None

    def score(self, attempt: Attempt) -> float:
        """Return the share of right fields, or 0 if the reply is anything but JSON."""
        wanted = parse_json(attempt.example.answer)
        try:
            return share_of_right_fields(parse_json(attempt.reply), wanted)
        except (ValueError, RecursionError):
            return 0.0


def share_of_right_fields(given: object, wanted: object) -> float:
    """Compare two JSON values. A missing field costs as much as a wrong or an extra one."""
    given_fields = dict(_fields(given))
    wanted_fields = dict(_fields(wanted))
    shared = given_fields.keys() & wanted_fields.keys()
    right = [path for path in shared if _is_same(given_fields[path], wanted_fields[path])]
    return len(right) / len(given_fields.keys() | wanted_fields.keys())


def _fields(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, object]]:
    """Yield the innermost values with their paths. An empty object or list counts as one."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    elif isinstance(value, list) and value:
        for position, inner in enumerate(value):
            yield from _fields(inner, (*path, position))
    else:
        yield path, value


def _is_same(given: object, wanted: object) -> bool:
    """Compare as JSON does: 1 is 1.0, but is not true."""
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def parse_json(text: str) -> object:
    """Read strict JSON, which has no repeated key and no NaN."""
    return json.loads(text, object_pairs_hook=_object_of, parse_constant=_refuse_constant)


def _object_of(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated key, or a reply could give a field several values at no cost."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a key is repeated")
    return fields


def _refuse_constant(name: str) -> object:
    raise ValueError(f"{name} is not JSON")
