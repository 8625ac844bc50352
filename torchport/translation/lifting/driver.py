"""Running the lifts, one pass each."""

from collections.abc import Callable, Collection

from torchport.translation.inference import rewrite
from torchport.translation.ir import Op, Value, sources
from torchport.translation.lifting.context import Context
from torchport.translation.lifting.dense import lift_dense
from torchport.translation.normalize.builder import simplified

Lift = Callable[[Op, Context], dict[Value, Value] | None]

# Larger patterns come first, before smaller ones take their parts.
LIFTS: dict[str, Lift] = {
    "dense layers": lift_dense,
}


def lift(context: Context, without: Collection[str] = ()) -> list[str]:
    """Replace what the lifts find in `context.program`, and return the names of those that did."""
    used = []
    for name, function in LIFTS.items():
        if name not in without and (replacements := _search(function, context)):
            context.program = rewrite(context.program, replacements, simplified)
            used.append(name)
    return used


def _search(function: Lift, context: Context) -> dict[Value, Value]:
    """Offer each operation that is still needed, from the results backwards."""
    program, replacements = context.program, dict[Value, Value]()
    old = set(program.ops)
    live = {value.op for values in program.results.values() for value in values}
    for op in reversed(program.ops):
        if op not in live or not op.outputs:
            continue
        if not any(value in replacements for value in op.outputs):
            replacements.update(function(op, context) or {})
        pending = [replacements[value].op for value in op.outputs if value in replacements]
        if len(pending) < len(op.outputs):
            pending += sources(op)
        while pending:
            if (needed := pending.pop()) not in live:
                live.add(needed)
                pending += [] if needed in old else sources(needed)
    return replacements
