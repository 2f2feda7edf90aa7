"""A calculator for word problems, and a reward that looks only at the final answer."""

import ast
import math
import operator
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.USub: operator.neg, ast.UAdd: operator.pos},
}
_LONGEST = 200


def calc(expression: str) -> str:
    """Work out arithmetic.

    Args:
        expression: Numbers with + - * / and brackets, such as (3+4)*2.
    """
    if len(expression) > _LONGEST:
        raise ValueError("too long")
    try:
        value = _value(ast.parse(expression.strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError("not arithmetic") from None
    return str(value.numerator if value.denominator == 1 else round(float(value), 4))


def _value(node: ast.expr) -> Any:
    """The expression is parsed, and never run."""
    match node:
        case ast.Constant(int() | float() as number) if math.isfinite(number):
            return Fraction(str(number))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("not arithmetic")


def correct(completions: list[Any], answer: list[Any], **_: Any) -> list[float]:
    """1 if the last reply is the answer, to two decimal places."""
    replies = (said if isinstance(said, str) else said[-1]["content"] for said in completions)
    return [float(_is(reply, wanted)) for reply, wanted in zip(replies, answer, strict=True)]


def _is(reply: str, wanted: Any) -> bool:
    try:
        return abs(float(reply) - float(wanted)) <= 0.0051
    except ValueError:
        return False
