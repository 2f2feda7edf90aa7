"""The reward `exact`: the reply is the answer, and numbers compare as numbers."""

import re
import unicodedata

from guessgym.data.numbers import parse_number
from guessgym.rewards.reward import AnswerReward, Attempt

_CODE = re.compile(r"0\d+")  # such as the postcode 01234, which is not the number 1234


class ExactReward(AnswerReward):
    """Gives 1 or 0."""

    name = "exact"

    def score(self, attempt: Attempt) -> float:
        """Return 1 if the reply is the answer's text, or its number."""
        answer = attempt.example.answer.strip()
        return float(attempt.reply == answer or _is_same_number(attempt.reply, answer))


def _is_same_number(reply: str, answer: str) -> bool:
    if _CODE.fullmatch(answer) or _currency_signs(reply) != _currency_signs(answer):
        return False
    wanted = parse_number(answer)
    return wanted is not None and parse_number(reply) == wanted


def _currency_signs(text: str) -> list[str]:
    return [character for character in text if unicodedata.category(character) == "Sc"]
