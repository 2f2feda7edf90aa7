"""Read a reply as a SymPy formula. SymPy's own parser would run it as Python."""

import ast
import operator
from collections.abc import Callable, Mapping

import sympy

_Names = Mapping[str, sympy.Expr]

_SIGNS: dict[type[ast.unaryop], Callable[[sympy.Expr], sympy.Expr]] = {
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_OPERATORS: dict[type[ast.operator], Callable[[sympy.Expr, sympy.Expr], sympy.Expr]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_FUNCTIONS: dict[str, Callable[[sympy.Expr], sympy.Expr]] = {
    "abs": sympy.Abs,
    "Abs": sympy.Abs,
    "sqrt": sympy.sqrt,
    "exp": sympy.exp,
    "log": sympy.log,
    "ln": sympy.log,
    "sin": sympy.sin,
    "cos": sympy.cos,
    "tan": sympy.tan,
    "cot": sympy.cot,
    "sec": sympy.sec,
    "csc": sympy.csc,
    "asin": sympy.asin,
    "acos": sympy.acos,
    "atan": sympy.atan,
    "sinh": sympy.sinh,
    "cosh": sympy.cosh,
    "tanh": sympy.tanh,
}
_CONSTANTS = {"pi": sympy.pi, "E": sympy.E, "I": sympy.I}

# These limits keep a formula quick to compute.
_MOST_CHARACTERS = 5000
_LARGEST_NUMBER = 1e100
_HIGHEST_DEGREE = 100
_LARGEST_ARGUMENT = 1000


def parse_formula(text: str, local_dict: _Names | None = None) -> sympy.Expr:
    """Parse as `sympy.parse_expr` does, but only arithmetic and elementary functions."""
    if len(text) > _MOST_CHARACTERS:
        raise ValueError("too long")
    tree = ast.parse(text.strip(), mode="eval")
    return _build(tree.body, {**_CONSTANTS, **(local_dict or {})}, degree=1)


def _build(node: ast.expr, names: _Names, degree: float) -> sympy.Expr:
    """Return the node's formula. `degree` is the product of the powers that it is raised to."""
    match node:
        case ast.Constant(int() | float() as number) if abs(number) < _LARGEST_NUMBER:
            return sympy.Number(number)
        case ast.Name(name):
            return names.get(name, sympy.Symbol(name))
        case ast.UnaryOp(sign, operand) if type(sign) in _SIGNS:
            return _SIGNS[type(sign)](_build(operand, names, degree))
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            second = _build(right, names, degree)
            if isinstance(operation, ast.Pow):
                degree *= _largest_number_in(second)
            if degree <= _HIGHEST_DEGREE:
                first = _build(left, names, degree)
                return _OPERATORS[type(operation)](first, second)
        case ast.Call(ast.Name(name), [operand], []) if name in _FUNCTIONS:
            argument = _build(operand, names, degree)
            if _largest_number_in(argument) <= _LARGEST_ARGUMENT:
                return _FUNCTIONS[name](argument)
        case ast.Call(ast.Name("Integral"), [integrand, ast.Name() as variable], []):
            # Some of reasoning-gym's own answers hold an integral that SymPy left unsolved.
            return sympy.Integral(_build(integrand, names, degree), _build(variable, names, degree))
    raise ValueError("no formula, or too large a one")


def _largest_number_in(formula: sympy.Expr) -> float:
    """Return the largest magnitude of any part that is a number, and at least 1."""
    sizes = [abs(complex(part)) for part in sympy.preorder_traversal(formula) if part.is_number]
    return max([1.0, *sizes])
