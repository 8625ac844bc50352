"""Rewriting the expressions that Python would decide on the spot, such as `a if b else c`."""

import ast
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymInt, Tensor

from torchport import ops
from torchport.export.control_flow import markers
from torchport.export.control_flow.lists import StackedList
from torchport.export.control_flow.markers import Spec, as_condition, as_tensor, settled

_BINARY = {ast.BitAnd: "and_", ast.BitOr: "or_", ast.Mult: "mul"}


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
        is_item = isinstance(node.ctx, ast.Load) and isinstance(node.slice, ast.Name | ast.Call)
        return _helper(_item, node, node.value, node.slice) if is_item else node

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


def _choose(condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if (holds := settled(condition)) is not None:
        return then() if holds else otherwise()
    return markers.branch(condition, lambda: [then()], lambda: [otherwise()])[0]


def _logical(is_and: bool, first: Any, second: Callable[[], Any]) -> Any:
    if (holds := settled(first)) is not None:
        return second() if holds == is_and else first
    one, other = as_condition(first), as_condition(second())
    return one & other if is_and else one | other


def _binary(name: str, left: Any, right: Any) -> Any:
    if isinstance(left, list) and isinstance(right, SymInt) and left == [None]:
        return StackedList(right)
    if name != "mul" and any(isinstance(x, SymBool | Tensor) for x in (left, right)):
        left, right = (as_tensor(x) if isinstance(x, SymBool | bool) else x for x in (left, right))
    return getattr(operator, name)(left, right)


def _item(items: Any, index: Any) -> Any:
    if isinstance(index, SymInt) and isinstance(items, list | tuple):
        return StackedList(len(items), torch.stack(items))[index]
    return items[index]


def _call(function: Any, /, *args: Any, **keywords: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, Tensor) and name in _METHODS:
        return _METHODS[name](owner, *args, **keywords)
    if args and isinstance(args[0], StackedList) and name in _ON_LISTS:
        return _ON_LISTS[name](*args, **keywords)
    if args and all(isinstance(x, int | float | SymInt | torch.SymFloat) for x in args):
        is_traced = not all(isinstance(x, int | float) for x in args)
        if is_traced and not keywords and function in _ON_NUMBERS:
            return _ON_NUMBERS[function](*args)
    return (_suppress if function is ops.non_max_suppression else function)(*args, **keywords)


def _unbind(x: Tensor, dim: int = 0) -> Any:
    size = x.shape[dim]
    return StackedList(size, x.movedim(dim, 0)) if isinstance(size, SymInt) else x.unbind(dim)


def _squeeze(x: Tensor, *dims: Any, **named: Any) -> Tensor:
    """In a branch that the example does not take, the axis may not have the size 1."""
    if len(dims) == 1 and isinstance(dims[0], int) and isinstance(x.shape[dims[0]], SymInt):
        return x.select(dims[0], 0)
    return x.squeeze(*dims, **named)


def _range(*bounds: Any) -> Range:
    return Range(*((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]))


def _suppress(
    boxes: Tensor, scores: Tensor, limit: int, overlap: float, threshold: float = -float("inf")
) -> Tensor:
    settings = [as_tensor(limit), as_tensor(overlap).float(), as_tensor(threshold).float()]
    inputs = [boxes[None], scores[None, None], *(x.reshape(1) for x in settings)]
    (chosen,) = markers.operator("NonMaxSuppression", inputs, [Spec(torch.int64, [None, 3])])
    return chosen[:, 2].int()


_METHODS: dict[str, Callable[..., Any]] = {"unbind": _unbind, "squeeze": _squeeze}
_ON_LISTS: dict[str, Callable[..., Any]] = {
    "list": lambda items: items,
    "len": lambda items: items.length,
    "_len": lambda items: items.length,
    "stack": StackedList.stack,
    "stack_written": StackedList.stack,
    "cat": lambda items, dim=0: items.stack(dim - (dim < 0)).flatten(
        dim - (dim < 0), dim + (dim >= 0)
    ),
    "put": StackedList.put,  # which translated models define
}
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    range: _range,
    min: lambda *numbers: reduce(torch.sym_min, numbers),
    max: lambda *numbers: reduce(torch.sym_max, numbers),
    int: torch.sym_int,
    float: torch.sym_float,
}
HELPERS = {
    f"_torchport_{function.__name__}": function
    for function in (_choose, _logical, negated, _binary, _item, _call)
}
