"""Rewriting the expressions that Python would decide on the spot, such as `a if b else c`."""

import ast
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import SymBool, SymInt, Tensor

from torchport.export.control_flow import carrying
from torchport.export.control_flow.lists import StackedList, is_list
from torchport.export.control_flow.markers import as_condition, as_size, as_tensor, settled
from torchport.export.control_flow.source import contains
from torchport.export.control_flow.variables import Variables

_BINARY = {ast.BitAnd: "and_", ast.BitOr: "or_", ast.Mult: "mul"}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}


class Range(NamedTuple):
    """A `range` whose bounds depend on the inputs."""

    start: Any
    stop: Any
    step: int


class Rewriter(ast.NodeTransformer):
    """Turns such expressions into calls of `HELPERS`."""

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return _helper(_choose, node, node.test, _later(node.body), _later(node.orelse))

    def visit_Assign(self, node: ast.Assign) -> Any:
        if isinstance(choice := node.value, ast.IfExp) and isinstance(node.targets[0], ast.Name):
            # As a statement, it is known which variables still hold a list that is chosen.
            one, other = (ast.Assign(node.targets, x) for x in (choice.body, choice.orelse))
            branch = ast.copy_location(ast.If(choice.test, [one], [other]), node)
            return self.visit(ast.fix_missing_locations(branch))
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.stmt:
        test = node.test
        if contains([node], ast.Raise):  # a check of the inputs, which the trace may take as passed
            node.test = ast.Constant(None)
            self.generic_visit(node)
            node.test = test
        else:
            self.generic_visit(node)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        name = _COMPARISONS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        operands = node.left, *node.comparators
        return _helper(_compare, node, ast.Constant(name), *operands) if name else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        is_and = ast.Constant(isinstance(node.op, ast.And))
        return reduce(lambda a, b: _helper(_logical, node, is_and, a, _later(b)), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _helper(negated, node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        name = _BINARY.get(type(node.op))
        return _helper(_binary, node, ast.Constant(name), node.left, node.right) if name else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        index = ast.Subscript(ast.Name("_torchport_index", ast.Load()), node.slice, ast.Load())
        return _helper(_item, node, node.value, index)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        result = _helper(_call, node, node.func, *node.args)
        result.keywords = node.keywords
        return result


def negated(value: Any) -> Any:
    holds = settled(value)
    return ~as_condition(value) if holds is None else not holds


def _helper(function: Callable[..., Any], place: ast.expr, *arguments: ast.expr) -> ast.Call:
    name = ast.Name(f"_torchport_{function.__name__}", ast.Load())
    return ast.fix_missing_locations(ast.copy_location(ast.Call(name, [*arguments], []), place))


def _later(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _pure(later: Any) -> Any:
    """The value of an expression that the model may skip, and that so must change nothing."""
    variables: Variables = later.__globals__
    with variables.isolated({}, later.__code__.co_names):
        return later()


def _choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if (holds := settled(condition)) is not None:
        return then() if holds else otherwise()
    (result,) = carrying.branch(condition, lambda: [_pure(then)], lambda: [_pure(otherwise)])
    if isinstance(result, StackedList):
        result.is_shared = True
    return result


def _logical(is_and: bool, first: Any, second: Callable[[], Any]) -> Any:
    if (holds := settled(first)) is not None:
        return second() if holds == is_and else first
    one, other = as_condition(first), as_condition(_pure(second))
    return one & other if is_and else one | other


def _compare(name: str, left: Any, right: Any) -> Any:
    """Sizes are compared as tensors. Or else what the trace assumes would decide the condition."""
    result = getattr(operator, name)(left, right)
    if isinstance(result, SymBool):
        return getattr(operator, name)(as_tensor(left), as_tensor(right))
    return result


def _binary(name: str, left: Any, right: Any) -> Any:
    if isinstance(left, list) and isinstance(right, SymInt) and left == [None]:
        return StackedList(right)
    if name != "mul" and any(isinstance(x, SymBool | Tensor) for x in (left, right)):
        left, right = (as_tensor(x) if isinstance(x, SymBool | bool) else x for x in (left, right))
    return getattr(operator, name)(left, right)


def _item(items: Any, index: Any) -> Any:
    if isinstance(index, SymInt) and isinstance(items, list | tuple):
        return StackedList.of(items)[index]
    return items[_within(items, index) if isinstance(items, Tensor) else index]


def _within(x: Tensor, index: Any) -> Any:
    """Cut slices at their axis's end, where a trace would take for granted that they fit."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, slice | int) for part in parts):
        return index
    return tuple(
        slice(part.start, torch.sym_min(part.stop, size), part.step)
        if isinstance(part, slice) and isinstance(part.stop, SymInt)
        else part
        for part, size in zip(parts, x.shape, strict=False)
    )


def _call(function: Any, /, *args: Any, **keywords: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, Tensor) and name in _METHODS:
        return _METHODS[name](owner, *args, **keywords)
    if args and is_list(args[0]) and name in LIST_COPIES and not isinstance(args[-1], int):
        return LIST_COPIES[name](StackedList.of(args[0]), *args[1:])
    if args and isinstance(args[0], StackedList) and name in _ON_LISTS:
        return _ON_LISTS[name](*args, **keywords)
    if args and all(isinstance(x, int | float | SymInt | torch.SymFloat) for x in args):
        is_traced = not all(isinstance(x, int | float) for x in args)
        if is_traced and not keywords and function in _ON_NUMBERS:
            return _ON_NUMBERS[function](*args)
    if function is torch.broadcast_shapes and any(
        isinstance(size, SymInt) for shape in args for size in shape
    ):
        return _broadcast_shapes(*args)
    return function(*args, **keywords)


def _unbind(x: Tensor, dim: int = 0) -> Any:
    size = x.shape[dim]
    return StackedList(size, x.movedim(dim, 0)) if isinstance(size, SymInt) else x.unbind(dim)


def _squeeze(x: Tensor, *dims: Any, **named: Any) -> Tensor:
    """In a branch that the example does not take, the axis may not have the size 1."""
    if len(dims) == 1 and isinstance(dims[0], int) and isinstance(x.shape[dims[0]], SymInt):
        return x.select(dims[0], 0)
    return x.squeeze(*dims, **named)


def _broadcast_shapes(*shapes: Sequence[Any]) -> list[Any]:
    """A trace cannot ask which of the sizes are 1."""
    axes = zip_longest(*map(reversed, shapes), fillvalue=1)
    sizes = (reduce(lambda a, b: torch.where(a == 1, b, a), map(as_tensor, x)) for x in axes)
    return [*map(as_size, sizes)][::-1]


def _range(*bounds: Any) -> Range:
    return Range(*((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]))


_METHODS: dict[str, Callable[..., Any]] = {"unbind": _unbind, "squeeze": _squeeze}
# Translated models define these two, and `put`.
LIST_COPIES: dict[str, Callable[..., Any]] = {
    "scattered": StackedList.scattered,
    "resized": StackedList.resized,
}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    **LIST_COPIES,
    "list": StackedList.of,
    "len": lambda items: items.length,
    "_len": lambda items: items.length,
    "stack": StackedList.stack,
    "stack_written": StackedList.stack,
    "cat": StackedList.concatenate,
    "put": StackedList.put,
}
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: lambda *numbers: reduce(torch.sym_min, numbers),
    max: lambda *numbers: reduce(torch.sym_max, numbers),
    int: torch.sym_int,
    float: torch.sym_float,
}
HELPERS: dict[str, Any] = {"_torchport_index": np.s_} | {
    f"_torchport_{function.__name__}": function
    for function in (_choose, _logical, negated, _compare, _binary, _item, _call)
}
