"""Passes over a whole program: loops lose the variables they do not need, and twins become one."""

from collections.abc import Sequence
from typing import Any

from torchport.translation.inference import make, rewrite, with_inputs
from torchport.translation.ir import Op, Program, Value, loop_parts, ordered, uniform
from torchport.translation.normalize.builder import simplified
from torchport.translation.patterns import AnyOf, P, match, matches

_SHARED = frozenset({"Transpose", "Greater", "GreaterEqual", "Less", "LessEqual"})
_COUNTED = AnyOf(*(P(kind, "counter", P("Const", name="step")) for kind in ("Add", "Sub")))
_BOUNDED_TWICE = P(
    "LogicalAnd", P("Less", "behind", "stop"), P("Less", "ahead", "stop", name="test")
)


def tidy_loops(program: Program) -> Program:
    """Drop the loop variables that nothing reads, and make counters Python's own integers."""
    loops = [op for op in program.ops if op.kind == "While"]
    if not loops:
        return program
    if tests := {op.inputs[0]: test for op in loops if (test := _tighter_bound(op))}:
        program = rewrite(program, tests)
    ends = {op.inputs[1].op: op for op in program.ops if op.kind == "While"}
    live, replacements = _live_values(program, ends), {}
    for loop, end in ends.items():
        parts = loop_parts(end)
        # Counters that run alike have the same key, and any other variable a key of its own.
        keys = [_counter(*triple) or triple[1] for triple in zip(*parts[:3], strict=True)]
        kept: dict[Any, int] = {}
        for index, key in enumerate(keys):
            if parts.current[index] in live:
                kept.setdefault(key, index)
        kept = kept or {keys[0]: 0}
        indices, places = list(kept.values()), {key: place for place, key in enumerate(kept)}
        counters = {place for key, place in places.items() if isinstance(key, tuple)}
        types = [(end.outputs[index].dtype, None) for index in indices]
        initial = [parts.initial[index] for index in indices]
        known = loop.attrs.get("invariants", {})
        invariants = {new: known[old] for new, old in enumerate(indices) if old in known}
        attrs = {"counters": counters, "invariants": invariants}
        current = make("Loop", initial, attrs, loop.name, types).outputs
        inputs = [parts.condition, *current, *(parts.next[index] for index in indices)]
        final = make("While", inputs, {}, end.name, types).outputs
        for index, key in enumerate(keys):
            # One that is dropped is still needed to say which loop an op belongs to.
            replacements[parts.current[index]] = current[places.get(key, 0)]
            replacements[end.outputs[index]] = final[places.get(key, 0)]
    return rewrite(program, replacements, simplified)


def copy_shared_lists(program: Program) -> Program:
    """Source changes a list in place, where TensorFlow 2 makes a new one and may read the old."""
    replacements: dict[Value, Value] = {}
    for op in program.ops:
        changed = op.inputs[:1] if op.kind == "ListSet" else op.inputs * (op.kind == "Loop")
        copies = {
            index: make("ListCopy", [x], {}, op.name, [(x.dtype, x.shape)]).outputs[0]
            for index, x in enumerate(changed)
            if x.dtype == "list" and (changed.count(x) > 1 or _is_read_later(x, op, program))
        }
        if copies:
            new = with_inputs(op, [copies.get(n, x) for n, x in enumerate(op.inputs)], op.after)
            replacements.update(zip(op.outputs, new.outputs, strict=True))
    return rewrite(program, replacements) if replacements else program


def _is_read_later(items: Value, change: Op, program: Program) -> bool:
    others = {op for op in program.users[items] if op is not change and op.kind != "While"}
    # A choice between the old list and the new one makes the change only if it takes the new.
    others = {op for op in others if op.kind != "If" or change.outputs[0] not in op.inputs}
    return bool(others) and not others.issubset(ordered([change]))


def stored_constants(program: Program) -> Program:
    """Keep constants from training, in a model that has variables for what does train."""

    def marked(op: Op) -> Sequence[Value] | None:
        if op.kind != "Const" or op.outputs[0].host:
            return None
        types = [(value.dtype, value.shape) for value in op.outputs]
        return Op("Const", (), {**op.attrs, "trainable": False}, op.name, types).outputs

    return rewrite(program, rule=marked)


def merge_twins(program: Program) -> Program:
    """Compute each size, each transposition and each comparison once."""
    seen: dict[Any, Sequence[Value]] = {}

    def first(op: Op) -> Sequence[Value]:
        results = simplified(op)
        if len(results) != 1 or results[0].kind in ("Loop", "While", "Code", "Setting"):
            return results
        value = results[0]
        if value.host and value.const is not None:
            return seen.setdefault((value.dtype, value.shape, value.const.tobytes()), results)
        if not value.host and value.kind not in _SHARED:
            return results
        inputs = tuple(
            (x.shape, x.const.tobytes()) if x.host and x.const is not None else x
            for x in value.op.inputs
        )
        key = (value.kind, value.dtype, inputs, value.op.attrs.get("axis"))
        return seen.setdefault(key, results)

    return rewrite(program, rule=first)


def _tighter_bound(loop: Op) -> Value | None:
    """`tf.scan` counts from 1 for itself, and from 0 for `maximum_iterations`, to one bound."""
    parts = loop_parts(loop)
    counters = {triple[1]: _counter(*triple) for triple in zip(*parts[:3], strict=True)}
    for found in matches(_BOUNDED_TWICE, parts.condition):
        behind, ahead = (counters.get(found[key]) for key in ("behind", "ahead"))
        if behind and ahead and (behind[:2], ahead[:2]) == ((0, 1), (1, 1)):
            return found["test"]
    return None


def _counter(initial: Value, current: Value, following: Value) -> tuple[Any, ...] | None:
    found = match(_COUNTED, following, {"counter": current})
    if not found or not initial.host or initial.rank != 0 or not initial.dtype.startswith("int"):
        return None
    start = initial if initial.const is None else uniform(initial)
    step = uniform(found["step"]) if found["step"].rank == 0 else None
    return (
        (start, -step if following.kind == "Sub" else step, initial.dtype)
        if step is not None
        else None
    )


def _live_values(program: Program, ends: dict[Op, Op]) -> set[Value]:
    pending = [value for values in program.results.values() for value in values]
    live, visited = set(pending), set()
    while pending:
        value = pending.pop()
        op = value.op
        if op.kind == "While":
            needs = [op.inputs[0], op.inputs[1 + value.index]]
        elif op in ends:
            needs = [op.inputs[value.index], ends[op].inputs[1 + len(op.outputs) + value.index]]
        else:
            needs = [] if op in visited else list(op.inputs)
            visited.add(op)
        pending += [needed for needed in needs if needed not in live]
        live.update(needs)
    return live
