"""Making operations in their simplest form."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchport.translation.inference import make
from torchport.translation.ir import MALFORMED, Op, Value, constant
from torchport.translation.normalize.folding import fold
from torchport_compat.graph import Shape

# Given an op and its inputs, a rule gives what replaces its results, or None.
Rule = Callable[..., Value | Sequence[Value] | None]

_Entry = TypeVar("_Entry", bound=Rule)
RULES: dict[str, list[Rule]] = defaultdict(list)


def simplifies(*kinds: str) -> Callable[[_Entry], _Entry]:
    """Enter a rule for these ops."""

    def register(rule: _Entry) -> _Entry:
        for kind in kinds:
            RULES[kind].append(rule)
        return rule

    return register


def simplified(op: Op) -> Sequence[Value]:
    """The results of `op`, or simpler values that equal them."""
    for rule in RULES.get(op.kind, ()):
        try:
            found = rule(op, *op.inputs)
        except MALFORMED:
            continue  # a malformed node, which lowering reports if anything needs it
        if found is not None:
            results = [found] if isinstance(found, Value) else found
            if len(results) == len(op.outputs):
                return results
    return fold(op) or op.outputs


def build(
    kind: str,
    *inputs: Value | int | Sequence[int],
    name: str = "",
    dtype: str | None = None,
    shape: Shape = None,
    **attrs: Any,
) -> Value:
    """The result of an op with one output. By default it has the type of the first input."""
    values = [item if isinstance(item, Value) else constant(item) for item in inputs]
    return simplified(make(kind, values, attrs, name, [(dtype or values[0].dtype, shape)]))[0]


def like(op: Op, *inputs: Value | int | Sequence[int], kind: str = "", **attrs: Any) -> Value:
    """What an op with one output gives on other inputs, or as another kind."""
    values = [item if isinstance(item, Value) else constant(item) for item in inputs]
    settings = {**op.attrs, **attrs} if attrs else op.attrs
    types = [(op.outputs[0].dtype, None)]
    return simplified(make(kind or op.kind, values, settings, op.name, types))[0]
