"""The order in which operations are written, and the loops that they lie in."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial

from torchport.translation.ir import Op, Value, ordered
from torchport_compat.errors import ConfigError, printable

_STAYING = ("After", "Assign", "If", "Loop", "While")


def in_order(
    results: Sequence[Value], given: Container[Value], positions: Mapping[str, int]
) -> list[Op]:
    """All that `results` need, in the author's order, as far as their inputs allow."""
    needs = partial(_needs, given=given)
    places: dict[Op, int] = {}
    for op in ordered((value.op for value in results if value not in given), needs):
        is_prompt = not op.inputs or _regroups_a_layer(op)
        own = 0 if is_prompt else positions.get(op.name, 0)
        places[op] = max([own, *(places[source] for source in needs(op))])
    _postpone(places, needs)
    return sorted(places, key=places.__getitem__)


def loops_around(
    ops: Sequence[Op], results: Sequence[Value], given: Container[Value]
) -> dict[Op, frozenset[Op]]:
    """For each operation, the loops from one turn of which to the next it may change.

    Raises:
        ConfigError: If a result lies inside a loop.
    """
    around: dict[Op, frozenset[Op]] = {}
    for op in ops:
        loops = frozenset[Op]().union(*(around[source] for source in _needs(op, given)))
        if op.kind in ("Loop", "While"):
            loops = loops | {op} if op.kind == "Loop" else loops - {op.inputs[1].op}
        around[op] = loops
    if inner := [value for value in results if around.get(value.op)]:
        raise ConfigError(
            printable(f"{inner[0].op.name!r} lies inside a loop. Choose one of its results.")
        )
    return around


def _needs(op: Op, given: Container[Value]) -> list[Op]:
    return [value.op for value in (*op.inputs, *op.after) if value not in given]


def _postpone(places: dict[Op, int], needs: Callable[[Op], list[Op]]) -> None:
    """A change of an input's layout, and what is made of weights alone, wait until needed."""
    of_weights: set[Op] = set()
    changed = {op.inputs[0] for op in places if op.kind == "Assign"}  # these are read in order
    for op in places:
        parts = [x.op for x in op.inputs if not x.host]
        is_stored = (
            op.kind in ("Variable", "Code") and not op.inputs and op.outputs[0] not in changed
        )
        if is_stored or (parts and of_weights.issuperset(parts) and op.kind not in _STAYING):
            of_weights.add(op)
    users: dict[Op, list[Op]] = defaultdict(list)
    for op in reversed(places):
        is_layout = op.kind == "Transpose" and not op.name and op.inputs[0].kind == "Input"
        if users[op] and (is_layout or (op in of_weights and len(users[op]) == 1)):
            places[op] = min(places[user] for user in users[op])
        for source in needs(op):
            users[source].append(op)


def _regroups_a_layer(op: Op) -> bool:
    """Whether it only moves the axes of a layer's result, and so belongs in that layer's line."""
    for _ in range(3):
        if op.kind not in ("Reshape", "Transpose"):
            return False
        op = op.inputs[0].op
        if op.attrs.get("layers"):
            return True
    return False
