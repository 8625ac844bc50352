"""Patterns of operations, as small trees, and the one matcher for them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchport.translation.ir import Value, same, uniform

Found = dict[str, Value]

_COMMUTATIVE = frozenset({"Add", "Mul", "Maximum", "Minimum", "SquaredDifference", "LogicalAnd"})


class P:
    """The result of an op of one of the kinds "A|B", whose inputs match.

    An input's pattern is another pattern, a name for any value, or a number, which matches a
    constant of one element. A name that is used twice stands for one value. Without any inputs'
    patterns, all inputs match. `output` is the index of the result, or None for any.
    """

    def __init__(self, kinds: str, *inputs: Any, name: str = "", output: int | None = None) -> None:
        self.kinds, self.inputs = frozenset(kinds.split("|")), inputs
        self.name, self.output = name, output


class AnyOf:
    """The first of several patterns that fits."""

    def __init__(self, *options: Any, name: str = "") -> None:
        self.options, self.name = options, name


@dataclass(frozen=True)
class Weight:
    """A variable of floats, or a constant that may have been one before the graph was frozen."""

    name: str


def is_weight(value: Value) -> bool:
    """Whether a value can fill a layer's parameter."""
    is_known = value.shape is not None and None not in value.shape and 0 not in value.shape
    is_stored = value.kind == "Variable" or (value.kind == "Const" and value.rank != 0)
    return is_stored and is_known and value.dtype == "float32"


def match(pattern: Any, value: Value, known: Found | None = None) -> Found | None:
    """The value of each name in the pattern, or None if it does not fit."""
    return next(_matches(pattern, value, known or {}), None)


def matches(pattern: Any, value: Value) -> Iterator[Found]:
    """Each way in which the pattern fits."""
    return _matches(pattern, value, {})


def _matches(pattern: Any, value: Value, found: Found) -> Iterator[Found]:
    if isinstance(pattern, P):
        op = value.op
        if op.kind not in pattern.kinds or pattern.output not in (None, value.index):
            return
        if pattern.inputs and len(pattern.inputs) != len(op.inputs):
            return
        orders = (op.inputs, op.inputs[::-1]) if op.kind in _COMMUTATIVE else (op.inputs,)
        for named in _named(pattern.name, value, found):
            for inputs in orders:
                yield from _all_match(pattern.inputs, inputs, named)
    elif isinstance(pattern, str):
        yield from _named(pattern, value, found)
    elif isinstance(pattern, AnyOf):
        for named in _named(pattern.name, value, found):
            for option in pattern.options:
                yield from _matches(option, value, named)
    elif isinstance(pattern, Weight):
        if is_weight(value):
            yield from _named(pattern.name, value, found)
    elif value.const is not None and value.const.size == 1:
        number = uniform(value)
        if number is not None and abs(number - pattern) <= 1e-6 * abs(pattern):
            yield found


def _all_match(patterns: Sequence[Any], values: Sequence[Value], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _matches(patterns[0], values[0], found):
        yield from _all_match(patterns[1:], values[1:], more)


def _named(name: str, value: Value, found: Found) -> Iterator[Found]:
    if name not in found:
        yield {**found, name: value} if name else found
    elif same(found[name], value):
        yield found
