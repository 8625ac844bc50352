"""Making operations, with what can be known of their results: shapes, and which are not tensors.

An op needs no rule here. Without one, its shape is what the file declares, or unknown.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchport.translation.ir import MALFORMED, Op, Program, Value, ordered
from torchport.translation.shapes import RULES, merged
from torchport_compat.graph import Shape

# What Python's operators can do on single numbers, such as sizes and counters.
HOST_SCALAR_OPS = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "RealDiv": "{} / {}",
    "FloorDiv": "{} // {}",
    "FloorMod": "{} % {}",
    "Neg": "-{}",
    "Maximum": "max({}, {})",
    "Minimum": "min({}, {})",
    "Less": "{} < {}",
    "LessEqual": "{} <= {}",
    "Greater": "{} > {}",
    "GreaterEqual": "{} >= {}",
    "Equal": "{} == {}",
    "NotEqual": "{} != {}",
    "LogicalAnd": "{} and {}",
    "LogicalOr": "{} or {}",
    "LogicalNot": "not {}",
    "Floor": "math.floor({})",
    "Ceil": "math.ceil({})",
}
_ALWAYS_HOST = frozenset({"Dim", "Shape", "Size", "Rank", "Training", "Setting", "ListLength"})
_HOST_DTYPES = frozenset({"bool", "int32", "int64", "float32", "float64"})


def make(
    kind: str,
    inputs: Iterable[Value],
    attrs: Mapping[str, Any],
    name: str,
    types: Iterable[tuple[str, Shape]],
    after: tuple[Value, ...] = (),
) -> Op:
    """An operation whose results have the given types, and all else that can be inferred."""
    op = Op(kind, inputs, attrs, name, types, after)
    if rule := RULES.get(kind):
        # A rule does not guard against unknown ranks or malformed nodes; it just learns nothing.
        with suppress(*MALFORMED):
            shapes = rule(op, *op.inputs)
            shapes = shapes if isinstance(shapes, list) else [shapes] * len(op.outputs)
            for value, shape in zip(op.outputs, shapes, strict=False):
                value.shape = merged(shape, value.shape)
    for value in op.outputs:
        value.host = _is_host(value)
    return op


def with_inputs(
    op: Op, inputs: Iterable[Value], after: tuple[Value, ...] = (), *, keeps_shapes: bool = True
) -> Op:
    """A copy of `op` that reads other values."""
    types = [(value.dtype, value.shape if keeps_shapes else None) for value in op.outputs]
    return make(op.kind, inputs, op.attrs, op.name, types, after)


def rewrite(
    program: Program,
    replacements: Mapping[Value, Value] | None = None,
    rule: Callable[[Op], Sequence[Value] | None] | None = None,
) -> Program:
    """Copy a program with some values replaced. What does not change is shared.

    Args:
        program: The program.
        replacements: New values for old ones. They may be built on other old values.
        rule: Sees each operation once its inputs are final, and may give other results for it.
    """
    replaced = replacements or {}
    final: dict[Value, Value] = {}

    def chosen(value: Value) -> Value:
        while value in replaced:
            value = replaced[value]
        return value

    def needs(op: Op) -> list[Op]:
        return [chosen(value).op for value in (*op.inputs, *op.after)]

    def copied(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([final[chosen(value)] for value in values])

    roots = (chosen(value).op for values in program.results.values() for value in values)
    for op in ordered(roots, needs) if replaced else program.ops:
        inputs, after = copied(op.inputs), copied(op.after)
        new = op if (inputs, after) == (op.inputs, op.after) else with_inputs(op, inputs, after)
        results = rule(new) if rule else None
        final.update(zip(op.outputs, results or new.outputs, strict=True))
    return replace(program, results={key: copied(old) for key, old in program.results.items()})


def _is_host(value: Value) -> bool:
    op = value.op
    if op.kind in _ALWAYS_HOST:
        return True
    if op.kind == "Loop":
        return value.index in op.attrs.get("counters", ())
    if op.kind == "While":
        return op.inputs[1 + value.index].host
    if op.kind == "Code":
        return value.index in op.attrs.get("host", ())
    if op.kind == "If":
        return all(branch.host and branch.rank == 0 for branch in op.inputs[1:])
    if op.kind not in HOST_SCALAR_OPS and op.kind not in ("Pack", "Cast"):
        return False
    if not all(x.host and x.rank == 0 and x.dtype in _HOST_DTYPES for x in op.inputs):
        return False
    if op.kind == "Pack":
        return value.dtype in ("int32", "int64")
    return value.dtype in _HOST_DTYPES and all(map(_rounds_alike, op.inputs))


def _rounds_alike(value: Value) -> bool:
    """Whether Python's doubles give what float32 gives. `int(size * 0.7)` may differ by one."""
    return (
        value.dtype != "float32" or value.const is None or (float(value.const) * 1024).is_integer()
    )
