"""Recurrences as `nn.RNN` and `nn.Bidirectional`, and the steps that remain as cells."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.identifiers import shared_start
from torchport.translation.ir import Op, Program, Value, uniform
from torchport.translation.layers import Layer
from torchport.translation.lifting.context import Context, expression
from torchport.translation.lifting.recurrent.cells import Cell, Step, steps_to
from torchport.translation.lifting.recurrent.sequences import RECURRENCE, is_mask, joined, uncast
from torchport.translation.lifting.recurrent.sums import is_last_axis, width
from torchport.translation.lowering.arguments import only_set

_DIRECTIONS = {"fw": "forward", "bw": "backward"}
_STOCK_SCOPE = re.compile(
    r"((stack_)?bidirectional_rnn|bi_?rnn|rnn|while|gates|linear|.*cell|.*wrapper)(_\d+)?",
    re.IGNORECASE,
)
_PREFIXES = {1: ["cell."], 2: ["forward_layer.cell.", "backward_layer.cell."]}


@dataclass(frozen=True)
class _Call:
    """A call of a layer: one recurrence, or one in each direction and what merges them."""

    runs: tuple[Op, ...]
    x: Value
    output: Value
    backwards: bool = False

    @property
    def layer(self) -> tuple[Any, ...]:
        """Calls that agree in this can share a layer."""
        merge = (self.output.kind, self.output.rank) if len(self.runs) == 2 else None
        return tuple(run.attrs["cell"] for run in self.runs), self.backwards, merge

    @property
    def lengths(self) -> Value | None:
        """The lengths or the mask that the layer is given. It reverses a mask itself."""
        lengths = _lengths(self.runs[0])
        return _unflipped(lengths) if lengths and self.backwards and is_mask(lengths) else lengths

    @property
    def states(self) -> list[Value]:
        return [state for run in self.runs for state in run.outputs[1:]]


def make_layers(program: Program, context: Context) -> dict[Value, Value] | None:
    """Replacements for all recurrences and lone steps, or None if cells share only some weights."""
    steps = _lone_steps(program)
    read = {*program.users, *(value for values in program.results.values() for value in values)}
    groups: dict[Any, list[_Call]] = defaultdict(list)
    for each in _calls(program, {step.cell for step in steps}):
        groups[each.layer].append(each)
    replacements: dict[Value, Value] = {}
    homes: dict[Cell, Code | Layer | None] = {}
    for (cells, *_), calls in groups.items():
        flags = _flags(calls, read, program)
        pairs = zip(_PREFIXES[len(cells)], cells, strict=True)
        weights = {prefix + key: x for prefix, cell in pairs for key, x in cell.weights.items()}
        told = context.graph.training_mode.dropouts
        scope = _scope(cells, "{}", context)
        layer = context.layer(_constructor(calls[0], flags, told), weights, scope)
        if layer is None:
            return None
        if any(cell.first_weight.op.name in told for cell in cells):
            context.saved_modes[layer] = False
        homes[cells[0]] = code("{}.cell", layer)
        for each in calls:
            replacements.update(_results(each, layer, flags))
    for step in steps:
        if step.cell not in homes:
            homes[step.cell] = context.layer(
                step.cell.constructor, step.cell.weights, _scope([step.cell], "{}_cell", context)
            )
        if home := homes[step.cell]:
            text = "{}({}, {})[1]" if len(step.new) > 1 else "{}({}, {})[0]"
            taken = code(text, home, joined(step.parts), list(step.old))
            results = expression(taken, step.new, step.new[0].op.name, _labels(step.cell))
            replacements.update(zip(step.new, results, strict=True))
    return replacements


def _lone_steps(program: Program) -> list[Step]:
    """The steps of gated cells in a decoder, or the like. A plain one reads well as it is."""
    found: dict[Value, Step] = {}
    for value in (value for op in program.ops for value in op.outputs):
        for step in steps_to(value):
            is_gated = step.cell.name != "rnn" and not step.cell.masks
            if is_gated and width(step.old[0]) == step.cell.sizes[0]:
                found.setdefault(step.new[-1], step)
    return list(found.values())


def _calls(program: Program, stepped: set[Cell]) -> list[_Call]:
    calls = {}
    for op in program.ops:
        if op.kind == RECURRENCE:
            source = _unreversed(op.inputs[0], op)
            calls[op] = _Call((op,), source or op.inputs[0], op.outputs[0], source is not None)
        elif pair := _both_ways(op, calls, program):
            calls.update(dict.fromkeys(pair.runs, pair))
    layers = defaultdict(set)
    for op, each in calls.items():
        layers[op.attrs["cell"]].add(each.layer)
    # A cell lives in one layer. If its uses ask for several, it gets the plainest.
    plain = {cell for cell, asked in layers.items() if len(asked) > 1 or cell in stepped}
    while (
        grown := {cell for x in calls.values() if plain & {*x.layer[0]} for cell in x.layer[0]}
        - plain
    ):
        plain |= grown
    for op in calls:
        if op.attrs["cell"] in plain:
            calls[op] = _Call((op,), op.inputs[0], op.outputs[0])
    return list(dict.fromkeys(calls.values()))


def _both_ways(op: Op, calls: Mapping[Op, _Call], program: Program) -> _Call | None:
    """The call whose result `op` is, if it merges a recurrence's outputs with a reversed one's."""
    is_joined = op.kind == "ConcatV2" and len(op.inputs) == 3
    if op.kind != "Add" and not (is_joined and is_last_axis(op.inputs[2], op.outputs[0])):
        return None
    first, second = op.inputs[:2]
    last = second.op.inputs[0] if first.rank == 3 and second.op.inputs else second
    forward, backward = calls.get(first.op), calls.get(last.op)
    if not forward or not backward or (forward.backwards, backward.backwards) != (False, True):
        return None
    one, other = first.op, last.op
    outputs = {*one.outputs[:1], *other.outputs[:1], second}
    users = {user for value in outputs for user in program.users.get(value, ())}
    if (
        len(forward.runs) == 1
        and one.attrs["cell"] != other.attrs["cell"]
        and (forward.x, _lengths(one)) == (backward.x, backward.lengths)
        and bool(_initial(one)) == bool(_initial(other))
        and users <= {op, second.op}
        and all(outputs.isdisjoint(values) for values in program.results.values())
    ):
        is_whole = first.rank == 3 and _unreversed(second, other) is other.outputs[0]
        is_last = first.index == last.index == 1 and _ends_in_its_state(one)
        if is_whole or is_last:
            return _Call((one, other), forward.x, op.outputs[0])
    return None


def _unreversed(value: Value, run: Op) -> Value | None:
    """What a value was before it was reversed, if that was done within the run's lengths."""
    op, lengths = value.op, _lengths(run)
    if lengths is None or is_mask(lengths):
        return _unflipped(value) if lengths is None or _unflipped(lengths) else None
    if op.kind != "ReverseSequence" or (op.attrs["seq_dim"], op.attrs["batch_dim"]) != (1, 0):
        return None
    return op.inputs[0] if uncast(op.inputs[1]) is lengths else None


def _unflipped(value: Value) -> Value | None:
    op = value.op
    return op.inputs[0] if op.kind == "ReverseV2" and uniform(op.inputs[1]) == 1 else None


def _flags(calls: Sequence[_Call], read: set[Value], program: Program) -> dict[str, bool]:
    sequences = any(each.output in read and each.output.rank == 3 for each in calls)
    states = False
    for each in calls:
        for state in set(each.states) & read:
            is_last = state.index == 1 and not sequences and _ends_in_its_state(state.op)
            if len(each.runs) == 2:
                is_result = any(state in values for values in program.results.values())
                is_last = is_last and program.users[state] == [each.output.op] and not is_result
            states = states or not is_last
    return only_set(return_sequences=sequences, return_state=states)


def _constructor(each: _Call, flags: Mapping[str, bool], told: Mapping[str, Any]) -> Code:
    """`told` has the rates of dropout that a graph for inference lacks."""

    def running(run: Op, backwards: bool = False) -> Code:
        cell, direction = run.attrs["cell"], only_set(go_backwards=backwards)
        dropout = dict(cell.dropout) or told.get(cell.first_weight.op.name, {})
        return call("nn.RNN", cell.constructor, **flags, **direction, **dropout)

    layer = running(each.runs[0], each.backwards)
    if len(each.runs) == 1:
        return layer
    backward = layer != running(each.runs[1]) and running(each.runs[1], backwards=True)
    options = only_set(merge_mode=each.output.kind == "Add" and "sum", backward_layer=backward)
    return call("nn.Bidirectional", layer, **options)


def _results(each: _Call, layer: Layer, flags: Mapping[str, bool]) -> Iterator[tuple[Value, Value]]:
    initial = [state for run in each.runs for state in _initial(run)]
    limits = [each.lengths] if each.lengths else []
    keyword = "".join(", mask={}" if is_mask(x) else ", lengths={}" for x in limits)
    text = "{}({}" + ", {}" * bool(initial) + keyword + ")"
    called = code(text, layer, each.x, *[initial] * bool(initial), *limits)
    is_last = len(each.runs) == 1 and "return_sequences" not in flags
    old = [each.states[0] if is_last else each.output]
    old += each.states if "return_state" in flags else []
    sides = [""] if len(each.runs) == 1 else ["forward_", "backward_"]
    pairs = zip(sides, each.runs, strict=True)
    labels = ["", *(side + label for side, run in pairs for label in _labels(run.attrs["cell"]))]
    results = expression(called, old, each.runs[0].name, labels[: len(old)])
    yield from zip(old, results, strict=True)


def _labels(cell: Cell) -> tuple[str, ...]:
    return ("h", "c")[: len(cell.sizes)]


def _scope(cells: Sequence[Cell], pattern: str, context: Context) -> str:
    """`encoder/rnn/multi_rnn_cell/cell_0/basic_lstm_cell` is `encoder/lstm1`."""
    kind = pattern.format("bi" * (len(cells) == 2) + cells[0].name)
    paths = [cell.first_weight.op.name.split("/")[:-1] for cell in cells]
    scopes, number = [], ""
    if context.graph.has_objects and (own := shared_start([path[:-1] for path in paths])):
        return "/".join(own)  # its author named the layer that holds the cells
    for scope, *_ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)):
        if found := re.fullmatch(r"cell_?(\d+)", scope, re.IGNORECASE):
            number = str(int(found[1]) + 1)
        elif scope.lower() in _DIRECTIONS:
            kind = f"{_DIRECTIONS[scope.lower()]}_{kind}"
        elif not _STOCK_SCOPE.fullmatch(scope):
            scopes.append(scope)
    is_named = scopes and not number and re.search("lstm|gru|rnn|bidir", scopes[-1], re.IGNORECASE)
    return "/".join(scopes if is_named and kind == cells[0].name else [*scopes, kind + number])


def _lengths(run: Op) -> Value | None:
    return run.inputs[1] if run.attrs["has_lengths"] else None


def _initial(run: Op) -> tuple[Value, ...]:
    return run.inputs[1 + run.attrs["has_lengths"] :]


def _ends_in_its_state(run: Op) -> bool:
    """An empty sequence's last output is zero, and its final state is its initial one."""
    return not (_lengths(run) and _initial(run))
