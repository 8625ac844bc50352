"""Expressions, as templates with arguments.

A template is always a literal of this package. All that comes from a graph is an argument, and an
argument can only become a literal or a checked identifier, so no name or string becomes code.
"""

import ast
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from string import Formatter
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class Code:
    """An expression. `args` fill the template's `{}` or `{0}`."""

    template: str
    args: tuple[Any, ...] = ()


def code(template: str, *args: Any) -> Code:
    """An expression, such as `code("torch.where({}, {}, 0)", mask, x)`.

    An argument is another expression, a `Value`, a `Layer`, Python data, or a helper function or
    class, whose source is then copied into the generated file.
    """
    return Code(template, args)


def call(function: str | Code | Callable[..., Any], /, *args: Any, **keywords: Any) -> Code:
    """A call of a dotted name or of a helper, such as `call("F.pad", x, [1, 1], value=1)`."""
    holes = ", ".join([*["{}"] * len(args), *(f"{keyword}={{}}" for keyword in keywords)])
    if isinstance(function, str):
        return Code(f"{function}({holes})", (*args, *keywords.values()))
    return Code(f"{{}}({holes})", (function, *args, *keywords.values()))


def star(item: Any) -> Code:
    """`*item`, among a call's arguments or in a list."""
    return Code("*{}", (item,))


def map_leaves(item: Any, change: Callable[[Any], Any]) -> Any:
    """Copy an expression, with `change` applied to all that has no parts."""
    kind = type(item)
    if kind is Code:
        return Code(item.template, tuple([map_leaves(arg, change) for arg in item.args]))
    if kind is list or kind is tuple:
        return kind([map_leaves(part, change) for part in item])
    if kind is slice:
        return slice(*map_leaves((item.start, item.stop, item.step), change))
    if kind is dict:
        return {key: map_leaves(part, change) for key, part in item.items()}
    return change(item)


def leaves(item: Any) -> Iterator[Any]:
    """All of an expression that has no parts, as often as its source will show it."""
    kind = type(item)
    if kind is Code:
        for index in holes(item.template):
            yield from leaves(item.args[index])
    elif kind is list or kind is tuple or kind is dict:
        for part in item.values() if kind is dict else item:
            yield from leaves(part)
    elif kind is slice:
        yield from leaves((item.start, item.stop, item.step))
    else:
        yield item


def templates(item: Any) -> Iterator[str]:
    """The templates of an expression and of all its parts."""
    kind = type(item)
    if kind is Code:
        yield item.template
        yield from templates(item.args)
    elif kind is list or kind is tuple or kind is dict:
        for part in item.values() if kind is dict else item:
            yield from templates(part)
    elif kind is slice:
        yield from templates((item.start, item.stop, item.step))


@cache
def holes(template: str) -> tuple[int, ...]:
    """The argument that goes into each of a template's holes."""
    fields = [field for _, field, _, _ in Formatter().parse(template) if field is not None]
    return tuple(int(field) if field else index for index, field in enumerate(fields))


@cache
def names(template: str) -> frozenset[str]:
    """The identifiers that a template itself uses."""
    nodes = (node for statement in _parse(template) for node in ast.walk(statement))
    return frozenset(n.id for n in nodes if isinstance(n, ast.Name) and not n.id.startswith(_HOLE))


def to_ast(item: Any, other: Callable[[Any], ast.expr]) -> ast.expr:
    """The syntax tree of an expression. `other` is given the leaves that are not plain data."""
    if type(item) is Code:
        (statement,) = _parse(item.template)
        assert isinstance(statement, ast.Expr)
        filled: ast.expr = _filler(statement.value)([to_ast(arg, other) for arg in item.args])
        return filled
    if isinstance(item, np.generic):
        item = item.item()
    if item is None or item is ... or type(item) in (bool, str, complex):
        return ast.Constant(item)
    if type(item) in (int, float):
        return _number(item, other)
    if type(item) in (list, tuple):
        parts = [to_ast(part, other) for part in item]
        return (ast.List if type(item) is list else ast.Tuple)(parts, ast.Load())
    if type(item) is dict:
        keys: list[ast.expr | None] = [to_ast(key, other) for key in item]
        return ast.Dict(keys, [to_ast(part, other) for part in item.values()])
    if type(item) is slice:
        bounds = (item.start, item.stop, item.step)
        return ast.Slice(*(None if bound is None else to_ast(bound, other) for bound in bounds))
    return other(item)


def to_statements(item: Code, other: Callable[[Any], ast.expr]) -> list[ast.stmt]:
    """`to_ast` for a template that holds statements."""
    args = [to_ast(arg, other) for arg in item.args]
    return [_filler(statement)(args) for statement in _parse(item.template)]


_HOLE = "_hole"


def _number(number: float, other: Callable[[Any], ast.expr]) -> ast.expr:
    if number < 0 or (number == 0 and math.copysign(1, number) < 0):
        return ast.UnaryOp(ast.USub(), _number(-number, other))
    if isinstance(number, float) and not math.isfinite(number):
        spelling = ast.Constant("nan" if math.isnan(number) else "inf")
        return ast.Call(ast.Name("float", ast.Load()), [spelling], [])
    return ast.Constant(number)


@cache
def _parse(template: str) -> list[ast.stmt]:
    count = max(holes(template), default=-1) + 1
    return ast.parse(template.format(*(f"{_HOLE}{index}" for index in range(count)))).body


@cache
def _filler(node: ast.AST) -> Callable[[list[ast.expr]], Any]:
    """A function that copies a template's tree, with the arguments in its holes."""
    if isinstance(node, ast.Name) and node.id.startswith(_HOLE):
        index = int(node.id.removeprefix(_HOLE))
        return lambda args: args[index]
    fields = {name: _field_filler(part) for name, part in ast.iter_fields(node)}
    kind, place = type(node), {"lineno": 1} if isinstance(node, ast.stmt) else {}
    return lambda args: kind(**{name: fill(args) for name, fill in fields.items()}, **place)


def _field_filler(part: Any) -> Callable[[list[ast.expr]], Any]:
    if isinstance(part, list):
        fillers = [_field_filler(item) for item in part]
        return lambda args: [fill(args) for fill in fillers]
    if isinstance(part, ast.AST) and part._fields:
        return _filler(part)
    return lambda _: part
