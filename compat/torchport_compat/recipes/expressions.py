"""Variables and `eval(...)`: a small calculator over Python's syntax tree, never Python's eval."""

import ast
import copy
import math
import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.recipes.document import Entry, abridged

MAX_EXPRESSION_LENGTH = 500
MAX_MAGNITUDE = 1e18

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floating point, so that a huge power overflows at once
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "float": float,
    "int": int,
    "max": max,
    "min": min,
    "round": lambda number, digits=0: round(float(number), int(digits)),
}
_ALLOWED = f"Use numbers, variables, + - * / // % ** and {', '.join(_FUNCTIONS)}."


class _InvalidError(Exception):
    """What is wrong with an expression, before it is known where that is written."""


class Scope:
    """Variables that may use each other in any order, and those of an enclosing scope."""

    def __init__(self, variables: Entry, parent: "Scope | None" = None) -> None:
        self._variables = variables
        self._parent = parent
        self._values: dict[str, Any] = {}
        self._pending: list[str] = []

    def evaluate(self, value: Any, where: str) -> Any:
        """`value`, with every `eval(...)` in it replaced by its result."""
        try:
            return self._substitute(value, where)
        except RecursionError:
            raise ConfigError(
                f"{where}: expressions and their variables are nested too deeply. Simplify them."
            ) from None

    def _substitute(self, value: Any, where: str) -> Any:
        if isinstance(value, Entry):
            entry = copy.copy(value)
            entry.update({key: self._substitute(value[key], value.places[key]) for key in value})
            return entry
        if isinstance(value, list):
            return [self._substitute(item, where) for item in value]
        if not (isinstance(value, str) and value.startswith("eval(") and value.endswith(")")):
            return value
        try:
            return self._calculate(_parse(value[len("eval(") : -1]))
        except _InvalidError as error:
            where = getattr(value, "where", where)
            raise ConfigError(f"{where}: cannot evaluate {abridged(value)}: {error}") from None

    def _calculate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return self._look_up(name)
            case ast.Constant(value=int() | float() as number):
                return _number(number)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return self._call(_OPERATORS[type(op)], [operand])
            case ast.BinOp(op=op, left=left, right=right) if type(op) in _OPERATORS:
                return self._call(_OPERATORS[type(op)], [left, right])
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
                return self._call(_FUNCTIONS[name], args)
        raise _InvalidError(f"{abridged(ast.unparse(node))} is not allowed. {_ALLOWED}")

    def _call(self, function: Callable[..., Any], operands: list[ast.expr]) -> float:
        numbers = [_number(self._calculate(operand)) for operand in operands]
        try:
            return _number(function(*numbers))
        except OverflowError:
            return _number(math.inf)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise _InvalidError(f"{error}. Correct the expression.") from None

    def _look_up(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        if name in self._variables and name not in self._pending:
            self._pending.append(name)
            value = self._substitute(self._variables[name], self._variables.places[name])
            self._values[self._pending.pop()] = value
            return value
        if self._parent is not None and name in self._parent._variables:
            return self._parent._look_up(name)
        if name in self._pending:
            circle = " -> ".join([*self._pending[self._pending.index(name) :], name])
            raise _InvalidError(
                f"the variables depend on each other in a cycle ({circle}). Give one a value."
            )
        known: Mapping[Any, Any] = self._variables | (self._parent or self)._variables
        hint = suggest(name, map(str, known)) or " Define it at the top of the recipe."
        raise _InvalidError(f"there is no variable {name!r}.{hint}")


def _parse(expression: str) -> ast.expr:
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise _InvalidError(f"it is over the limit of {MAX_EXPRESSION_LENGTH} characters.")
    try:
        return ast.parse(f"({expression})", mode="eval").body
    except (SyntaxError, ValueError, MemoryError):
        raise _InvalidError(f"it is not a valid expression. {_ALLOWED}") from None


def _number(value: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if not isinstance(value, int | float):
        raise _InvalidError(f"{abridged(value)} is not a number. {_ALLOWED}")
    if not abs(value) <= MAX_MAGNITUDE:
        raise _InvalidError(f"a value is over the limit of {MAX_MAGNITUDE:g}. Use smaller numbers.")
    return value
