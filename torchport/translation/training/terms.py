"""Formulas: what a training op computes from gradients, variables and the step.

A formula is the same for every element of a tensor, so it holds in any layout, and can be
evaluated on plain numbers. Only `squares` and `total` reduce.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "cos", "sin", "tanh", "pow")},
    **{
        name: getattr(math, name)
        for name in ("floor", "ceil", "trunc", "isfinite", "isnan", "isinf")
    },
    "div": operator.truediv,
    "abs": abs,
    "min": min,
    "max": max,
    "round": round,
    "float": float,
    "sign": lambda x: (x > 0) - (x < 0),
    "and": lambda a, b: a and b,
    "or": lambda a, b: a or b,
    "not": operator.not_,
    "where": lambda condition, a, b: a if condition else b,
}
_COMMUTATIVE = ("add", "mul", "min", "max")
_TENSORS = ("gradient", "grad", "weight", "slot", "variable", "applied", "opaque")


@dataclass(frozen=True)
class Term:
    """One of `FUNCTIONS` over `args`, or else:

    - `const`, a number; `input`, a fed scalar; `variable`, as it was before the step;
    - `gradient`, a result of `tf.gradients`; `applied`, a variable after an `Apply` op;
    - `opaque`, a node that is no formula;
    - `squares`, the sum of its argument's squares; `total`, the sum of a set of those;
    - `summed`, a sparse gradient with its repeated rows added up;
    - `joined`, the rows of several sparse gradients; `clamped`, rows that are clipped one by one;
    - `computed`, a number that the graph works out from one counter, by other ops than these.
    """

    op: str
    args: tuple["Term", ...] = ()
    value: Any = None
    size: int = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", 1 + sum(arg.size for arg in self.args))
        object.__setattr__(self, "_hash", hash((self.op, self.args, self.value)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def is_scalar(self) -> bool:
        """Whether it is one number for the whole tensor."""
        if self.op in _TENSORS:
            return False
        return self.op == "squares" or all(arg.is_scalar for arg in self.args)

    def walk(self) -> Iterator["Term"]:
        """Every part, each after its own parts."""
        for arg in self.args:
            yield from arg.walk()
        yield self

    def find(self, *ops: str) -> list["Term"]:
        """The distinct parts of these kinds."""
        return list(dict.fromkeys(part for part in self.walk() if part.op in ops))

    def __add__(self, other: "Term | float") -> "Term":
        return make("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return make("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return make("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return make("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return make("div", self, other)

    def __pow__(self, other: "Term | float") -> "Term":
        return make("pow", self, other)


# What stands for a variable's own values, once a formula is the same for many.
GRAD, WEIGHT, STEP, RATE = Term("grad"), Term("weight"), Term("step"), Term("rate")


def const(value: float) -> Term:
    """A number, as the shortest decimal that is the same in float32."""
    if isinstance(value, float) and 1e-37 < abs(value) < 1e38:
        value = float(str(np.float32(value)))
    return Term("const", value=value)


def make(op: str, *operands: "Term | float") -> Term:
    """A term, or its value if that is known."""
    args = tuple(x if isinstance(x, Term) else const(x) for x in operands)
    if op == "where" and args[0].op == "const":
        return args[1] if args[0].value else args[2]
    if op == "min" and args[1] == const(math.inf):  # Keras clips to [0, inf] before a root
        return args[0]
    term = Term(op, args)
    if op in FUNCTIONS and all(arg.op == "const" for arg in args):
        return const(evaluate(term, {}))
    return term


def evaluate(term: Term, values: Mapping[Term, float]) -> Any:
    """The value of a formula, or NaN where it has none."""
    if term in values:
        return values[term]
    if term.op not in FUNCTIONS:
        return term.value if term.op == "const" else math.nan
    try:
        return FUNCTIONS[term.op](*(evaluate(arg, values) for arg in term.args))
    except (ArithmeticError, ValueError):
        return math.nan


def rewrite(term: Term, replace: Callable[[Term], Term | None]) -> Term:
    """Replace the outermost parts for which `replace` gives something."""
    if (replacement := replace(term)) is not None:
        return replacement
    args = tuple(rewrite(arg, replace) for arg in term.args)
    if args == term.args:
        return term
    return make(term.op, *args) if term.op in FUNCTIONS else Term(term.op, args, term.value)


def wildcards(names: str) -> list[Term]:
    """Parts of a pattern. A name in capitals matches a constant only."""
    return [Term("any", value=name) for name in names.split()]


def match(pattern: Term, term: Term) -> dict[str, Term] | None:
    """What each wildcard stands for, or None."""
    return next(matches(pattern, term), None)


def matches(pattern: Term, term: Term) -> Iterator[dict[str, Term]]:
    """Every way in which a pattern fits, since sums and products fit in either order."""
    return _matches(pattern, term, {})


def _matches(pattern: Term, term: Term, found: dict[str, Term]) -> Iterator[dict[str, Term]]:
    if pattern.op == "any":
        fits = term.op == "const" or not pattern.value.isupper()
        if fits and found.get(pattern.value, term) == term:
            yield found | {pattern.value: term}
    elif (pattern.op, pattern.value, len(pattern.args)) == (term.op, term.value, len(term.args)):
        for args in (term.args, term.args[::-1])[: 1 + (term.op in _COMMUTATIVE)]:
            partial = [found]
            for wanted, arg in zip(pattern.args, args, strict=True):
                partial = [more for so_far in partial for more in _matches(wanted, arg, so_far)]
            yield from partial
