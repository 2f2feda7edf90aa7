"""Reading a reply as a SymPy formula. SymPy's own parser would run it as Python."""

import ast
import operator
from collections.abc import Mapping
from typing import Any

import sympy

_OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Pow: operator.pow, ast.USub: operator.neg, ast.UAdd: operator.pos},
}
_CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I}
_FUNCTIONS = "sqrt exp log ln abs Abs sin cos tan cot sec csc asin acos atan sinh cosh tanh"
_MOST_CHARS, _HIGHEST_DEGREE, _LARGEST_ARGUMENT = 5000, 100, 1000


def parse_formula(text: str, local_dict: Mapping[str, Any] | None = None) -> Any:
    """As `sympy.parse_expr`, for arithmetic and elementary functions that are quick to compute."""
    if len(text) > _MOST_CHARS:
        raise ValueError("too long")
    return _built(ast.parse(text.strip(), mode="eval").body, _CONSTANTS | dict(local_dict or {}), 1)


def _built(node: ast.expr, names: Mapping[str, Any], degree: float) -> Any:
    """`degree` is the product of the powers that the node is raised to."""
    match node:
        case ast.Constant(int() | float() as number) if abs(number) < 1e100:
            return sympy.Number(number)
        case ast.Name(name):
            return names.get(name, sympy.Symbol(name))
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_built(operand, names, degree))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            second = _built(right, names, degree)
            if isinstance(sign, ast.Pow):
                degree *= _largest_number(second)
            if degree <= _HIGHEST_DEGREE:
                return _OPERATORS[type(sign)](_built(left, names, degree), second)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS.split():
            if _largest_number(inner := _built(argument, names, degree)) <= _LARGEST_ARGUMENT:
                return getattr(sympy, name, abs)(inner)
        case ast.Call(ast.Name("Integral"), [integrand, ast.Name(name)], []):  # in some answers
            return sympy.Integral(
                _built(integrand, names, degree), names.get(name, sympy.Symbol(name))
            )
    raise ValueError("no formula, or too large a one")


def _largest_number(formula: Any) -> float:
    parts = (part for part in sympy.preorder_traversal(formula) if part.is_number)
    return max([1.0, *(abs(complex(part)) for part in parts)])
