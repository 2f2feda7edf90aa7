"""A calculator for word problems, and a reward that looks only at the final answer."""

import ast
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction

_SIGNS: dict[type, Callable[[Fraction], Fraction]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_ARITHMETIC_CHARACTERS = re.compile(r"[\d\s.eE_+\-*/()]*")
_LONGEST_EXPRESSION = 200
_TOLERANCE = 0.0051  # two decimal places, and a little for floating point

Completion = str | list[dict[str, str]]  # a text, or with tools a list of messages


def calc(expression: str) -> str:
    """Work out arithmetic.

    Args:
        expression: Numbers with + - * / and brackets, such as (3+4)*2.
    """
    if len(expression) > _LONGEST_EXPRESSION:
        raise ValueError("too long")
    # Python's parser would print a warning for a text such as "3and 4".
    if not _ARITHMETIC_CHARACTERS.fullmatch(expression):
        raise ValueError("not arithmetic")
    try:
        tree = ast.parse(expression.strip(), mode="eval")
    except SyntaxError:
        raise ValueError("not arithmetic") from None
    value = _value(tree.body)
    if value.denominator == 1:
        return str(value.numerator)
    return str(round(float(value), 4))


def _value(node: ast.expr) -> Fraction:
    """Work out a parsed expression exactly. It is never run as code."""
    match node:
        case ast.Constant(int() | float() as number) if math.isfinite(number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)](_value(operand))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return _OPERATORS[type(operation)](_value(left), _value(right))
    raise ValueError("not arithmetic")


def correct(completions: list[Completion], answer: list[str | float], **_: object) -> list[float]:
    """Give 1 where the last reply is the answer, to two decimal places."""
    rewards = []
    for completion, wanted in zip(completions, answer, strict=True):
        reply = completion if isinstance(completion, str) else completion[-1]["content"]
        rewards.append(1.0 if _is_close(reply, wanted) else 0.0)
    return rewards


def _is_close(reply: str, wanted: str | float) -> bool:
    try:
        return abs(float(reply) - float(wanted)) <= _TOLERANCE
    except ValueError:
        return False
