"""Chains of steps of one cell, as `static_rnn` or a Python loop leaves them."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal

from torchport.translation.inference import make
from torchport.translation.ir import Op, Program, Value, sources, uniform
from torchport.translation.lifting.recurrent.cells import Cell, Step, steps_to
from torchport.translation.lifting.recurrent.sequences import (
    Held,
    held,
    is_zero,
    joined,
    recurrence,
    swapped,
)
from torchport.translation.lifting.recurrent.stacking import Column, restacked
from torchport.translation.lifting.recurrent.sums import is_last_axis, width
from torchport.translation.normalize.builder import build

Choices = Mapping[Value, Sequence[tuple[Value, Held]]]


def lift_chains(program: Program) -> dict[Value, Value]:
    """Replacements for the outputs and the final states of each chain."""
    places = {op: place for place, op in enumerate(program.ops)}
    values = [value for op in program.ops for value in op.outputs]
    choices: dict[Value, list[tuple[Value, Held]]] = defaultdict(list)
    for value in values:
        if choice := held(value):
            choices[choice.new].append((value, choice))
    replacements: dict[Value, Value] = {}
    # By the lengths within which they hold. Those under None always do.
    known: dict[Value | None, dict[Column, Value]] = defaultdict(dict)
    for chain in _chains([step for value in values for step in steps_to(value)]):
        raw = tuple(step.new[0] for step in chain)
        lengths = _lengths(chain)
        inputs = [part for step in chain for part in step.parts]
        if lengths is False or depends_on(inputs, raw, places) or raw in known[lengths]:
            continue
        columns = zip(*(step.parts for step in chain), strict=True)
        x = joined([_stacked(column, ChainMap(known[None], known[lengths])) for column in columns])
        name = raw[0].op.name
        sequence, *finals = recurrence(chain[0].cell, x, lengths, chain[0].old, name)
        known[lengths][raw] = sequence
        types = [(raw[0].dtype, raw[0].shape)] * len(chain)
        steps = make("Unpack", [sequence], {"axis": 1, "num": len(chain)}, name, types).outputs
        if lengths is None:
            replacements.update(zip(raw, steps, strict=True))
            replacements.update(zip(chain[-1].new, finals, strict=True))
            continue
        outputs = [_chosen(choices, new, lengths, time, None) for time, new in enumerate(raw)]
        for found, step in zip(outputs, steps, strict=True):
            replacements.update(dict.fromkeys(found, step))
        for old, new, final in zip(chain[-1].old, chain[-1].new, finals, strict=True):
            found = _chosen(choices, new, lengths, len(chain) - 1, old)
            replacements.update(dict.fromkeys(found, final))
        # Where the initial state is zero, the first step's state is an output too.
        for first in outputs[0] if all(outputs) else ():
            known[None][(first, *(found[-1] for found in outputs[1:]))] = sequence
    if replacements:
        replacements.update(rejoined(program, known[None]))
    return replacements


def rejoined(program: Program, known: Mapping[Column, Value]) -> Iterator[tuple[Value, Value]]:
    """Replace the ops that stack or join steps by the sequence that the steps came from."""
    counts = {len(column) for column in known}
    for op in program.ops:
        steps = op.inputs[:-1] if op.kind == "ConcatV2" else op.inputs
        if op.kind not in ("Pack", "ConcatV2") or len(steps) not in counts or steps[0].rank != 2:
            continue
        axis = op.attrs["axis"] if op.kind == "Pack" else uniform(op.inputs[-1])
        size = width(steps[0])
        if axis not in (0, 1) or not size or not (whole := restacked(steps, known)):
            continue
        whole = whole if axis else swapped(whole)
        if op.kind == "ConcatV2":
            shape = [-1, size * len(steps) if axis else size]
            whole = build("Reshape", whole, shape, name=op.name)
        yield op.outputs[0], whole


def depends_on(values: Iterable[Value], others: Iterable[Value], places: Mapping[Op, int]) -> bool:
    """Whether any of `values` needs one of `others`. `places` has each op's place in the order."""
    targets = {value.op for value in others}
    first, seen, pending = min(map(places.__getitem__, targets)), set(), [x.op for x in values]
    while pending:
        op = pending.pop()
        if op in targets:
            return True
        if op not in seen and places[op] > first:
            seen.add(op)
            pending += sources(op)
    return False


def _chains(steps: Sequence[Step]) -> Iterator[list[Step]]:
    after: dict[tuple[Cell, Column], Step] = {}
    for step in steps:
        after.setdefault((step.cell, tuple(map(_origin, step.old))), step)
    taken: set[int] = set()
    for step in steps:
        chain = [step]
        while id(step) not in taken and (following := after.get((step.cell, chain[-1].new))):
            chain.append(following)
        taken.update(map(id, chain))
        if len(chain) > 1 and len({(len(x.parts), x.cell.masks) for x in chain}) == 1:
            yield chain


def _origin(state: Value) -> Value:
    """The new state of the step before, that this one came from."""
    if state.kind == "Split" and is_last_axis(state.op.inputs[0], state):
        whole = state.op.inputs[1]  # `state_is_tuple=False` keeps the states side by side
        parts = whole.op.inputs[:-1] if whole.kind == "ConcatV2" else ()
        if [*map(width, parts)] == [*map(width, state.op.outputs)]:
            return parts[state.index]
    choice = held(state)
    return choice.new if choice else state


def _lengths(chain: Sequence[Step]) -> Value | Literal[False] | None:
    """The lengths past which the states are held, None if they are not, and False if only some."""
    found: set[Value | None] = set()
    for time, (before, step) in enumerate(pairwise(chain)):
        for earlier, state in zip(before.old, step.old, strict=True):
            choice = held(state)
            if choice and (choice.old is not earlier or uniform(choice.time) != time):
                return False
            found.add(choice and choice.lengths)
    return found.pop() if len(found) == 1 else False


def _chosen(choices: Choices, new: Value, lengths: Value, time: int, old: Value | None) -> Column:
    """The values that are `new` within the lengths, and past them `old`, or else zero."""
    return tuple(
        value
        for value, choice in choices.get(new, ())
        if (choice.lengths, uniform(choice.time)) == (lengths, time)
        and (choice.old is old if old else is_zero(choice.old))
    )


def _stacked(steps: Column, known: Mapping[Column, Value]) -> Value:
    return restacked(steps, known) or build("Pack", *steps, name=steps[0].op.name, axis=1)
