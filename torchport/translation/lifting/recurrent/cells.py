"""Recognizing one step of a plain, LSTM or GRU cell, from its output backwards."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

from torchport.translation.code import Code, call
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.recurrent.gates import (
    Gate,
    Rows,
    clipped,
    dropout_options,
    gate,
    matrix_sources,
    orders,
    paired_bias_sources,
    readings,
    row_count,
    vector_sources,
)
from torchport.translation.lifting.recurrent.sums import (
    Block,
    Term,
    block,
    is_product,
    unmasked,
    width,
)
from torchport.translation.lowering.arguments import only_set, setting

Weights = dict[str, tuple[Source, ...]]

_PEEPHOLES = ("input_peephole", "forget_peephole", "output_peephole")


@dataclass(frozen=True)
class Cell:
    """One of `torchport.nn`'s cells. Two are equal if their settings and weights are."""

    name: str
    constructor: Code
    weights: Weights = field(hash=False)
    sizes: tuple[int, ...]  # of its states
    first_weight: Value  # which tells most cells apart
    dropout: tuple[tuple[str, Any], ...] = ()  # settings of the layer that runs it
    masks: frozenset[Value] = field(default=frozenset(), compare=False)


class Step(NamedTuple):
    """A cell's step: the parts of its input, and its states. The first new state is its output."""

    cell: Cell
    parts: tuple[Value, ...]
    old: tuple[Value, ...]
    new: tuple[Value, ...]


def steps_to(output: Value) -> list[Step]:
    """The ways to read a value as a cell's output. They differ in what is input and what state."""
    if output.rank != 2 or output.dtype != "float32":
        return []
    if output.kind == "LSTMBlockCell":
        return [*block_lstm(output.op)] if output.index == 6 else []
    if output.kind == "GRUBlockCell":
        return [*_block_gru(output.op)] if output.index == 3 else []
    steps = (*_lstm(output), *_gru(output), *_plain(output))
    return [step for step in steps if step.cell.dropout or not step.cell.masks]


def block_lstm(op: Op) -> Iterator[Step]:
    """The step of an `LSTMBlockCell`, or all those of a `BlockLSTM`."""
    x, memory, hidden, kernel, *peepholes, bias = op.inputs[-8:]
    units = (width(kernel) or 0) // 4
    spans = [(index * units, (index + 1) * units) for index in (0, 2, 1, 3)]
    rows = _joined_rows(x, hidden, [block(kernel, span, 2) for span in spans], units)
    vectors = {"bias": [block(bias, span, 1) for span in spans]}
    if op.attrs["use_peephole"]:
        pairs = zip(_PEEPHOLES, peepholes, strict=True)
        vectors |= {name: [block(peephole, (0, units), 1)] for name, peephole in pairs}
    clip = max(setting(op, "cell_clip"), 0)
    options = only_set(
        forget_bias=setting(op, "forget_bias"),
        peepholes=op.attrs["use_peephole"],
        cell_clip=clip,
        straight_through=bool(clip),
    )
    if rows and (weights := _vectors(vectors)):
        cell = _cell("lstm", rows, weights, options)
        yield Step(cell, (x,), (hidden, memory), (op.outputs[6], op.outputs[1]))


def _block_gru(op: Op) -> Iterator[Step]:
    x, hidden, gate_kernel, kernel, gate_bias, bias = op.inputs
    units = width(kernel) or 0
    spans = [(units, 2 * units), (0, units), (0, units)]
    kernels = map(block, (gate_kernel, gate_kernel, kernel), spans, [2] * 3)
    rows = _joined_rows(x, hidden, [*kernels], units)
    weights = _vectors({"bias": [*map(block, (gate_bias, gate_bias, bias), spans, [1] * 3)]})
    if rows and weights:
        yield Step(_cell("gru", rows, weights, {}), (x,), (hidden,), (op.outputs[3],))


def _plain(output: Value) -> Iterator[Step]:
    found = gate(output)
    if found and found.has_only("product", "bias") and (weights := _biases([found])) is not None:
        for rows in _shared_readings([found], width(output) or 0):
            cell = _cell("rnn", rows, weights, _activations(found))
            yield Step(cell, rows[0][0].parts, rows[0][1].parts, (output,))


def _lstm(output: Value) -> Iterator[Step]:
    hidden, proj_clip = _unclipped(output)
    size, projected = width(output) or 0, {}
    if is_product(hidden) and (projection := block(hidden.op.inputs[1], (0, size), 2)):
        rows = Rows((), projection, (0, row_count(projection)))
        hidden, projected = hidden.op.inputs[0], {"projection": matrix_sources([rows])}
    elif proj_clip:
        return
    for opened, squashed in orders(hidden, "Mul"):
        if len(squashed.op.inputs) != 1 or not (o := gate(opened)):
            continue
        memory = squashed.op.inputs[0]
        total, cell_clip = _unclipped(memory)
        for old, i, f, g in _memory_updates(total):
            gates = [i, f, g, o]
            weights, peepholes = _biases(gates), _peepholes(gates, [old, old, memory])
            if (
                weights is None
                or peepholes is None
                or g.origin[0].kind != squashed.kind
                or not i.activation == f.activation == o.activation
                or not all(x.has_only("product", "bias", "peephole") for x in (i, g, o))
                or f.of_kind("gated")
            ):
                continue
            options = _activations(g, o) | only_set(
                forget_bias=sum(term.number for term in f.of_kind("number")),
                peepholes=bool(peepholes),
                cell_clip=cell_clip,
                proj_size=projected and size,
                proj_clip=proj_clip,
            )
            for read in _shared_readings(gates, size):
                cell = _cell("lstm", read, weights | peepholes | projected, options)
                yield Step(cell, read[0][0].parts, (*read[0][1].parts, old), (output, memory))


def _memory_updates(total: Value) -> Iterator[tuple[Value, Gate, Gate, Gate]]:
    """Read `f * old + i * g`."""
    for kept, added in orders(total, "Add"):
        for (forget, old), (opened, news) in product(orders(kept, "Mul"), orders(added, "Mul")):
            if (f := gate(forget)) and (i := gate(opened)) and (g := gate(news)):
                yield old, i, f, g


def _gru(output: Value) -> Iterator[Step]:
    """Read `z * old + (1 - z) * candidate`."""
    for kept, added in orders(output, "Add"):
        for (keep, old), (rest, news) in product(orders(kept, "Mul"), orders(added, "Mul")):
            if rest.kind != "Sub" or (uniform(rest.op.inputs[0]), rest.op.inputs[1]) != (1, keep):
                continue
            if (z := gate(keep)) and (candidate := gate(news)):
                read = _reset_after if candidate.of_kind("gated") else _reset_before
                for cell, parts in read(z, candidate, old):
                    yield Step(cell, parts, (old,), (output,))


def _reset_before(z: Gate, candidate: Gate, old: Value) -> Iterator[tuple[Cell, tuple[Value, ...]]]:
    units = _units(z)
    for x, state in readings(candidate.of_kind("product"), units):
        for reset, masked in orders(state.parts[0], "Mul"):
            hidden, mask = (masked, state.mask) if state.mask else unmasked(masked)
            if hidden is not old or not (r := gate(reset)) or r.activation != z.activation:
                continue
            gates = [z, r, candidate]
            weights = _biases(gates)
            if weights is not None and all(each.has_only("product", "bias") for each in gates):
                for rows in _shared_readings([z, r], units):
                    if (rows[0][0].parts, rows[0][1].parts) == (x.parts, (old,)):
                        options = _activations(candidate, z)
                        last = x, state._replace(mask=mask)
                        yield _cell("gru", [*rows, last], weights, options), x.parts


def _reset_after(z: Gate, candidate: Gate, old: Value) -> Iterator[tuple[Cell, tuple[Value, ...]]]:
    gated, *others = candidate.of_kind("gated")
    if others or not gated.value or not (r := gate(gated.value)) or r.activation != z.activation:
        return
    outer = tuple(term for term in candidate.terms if term is not gated)
    gates = [z, r, candidate._replace(terms=outer + gated.inner)]
    weights = _reset_after_biases(gates, [term for term in gated.inner if term.kind == "bias"])
    if weights is not None and all(each.has_only("product", "bias") for each in gates):
        inner = [term.value for term in gated.inner if term.kind == "product"]
        for rows in _shared_readings(gates, _units(z)):
            if [*rows[0][1].parts] == inner == [old]:
                options = _activations(candidate, z) | {"reset_after": True}
                options |= {"gate_recurrent_bias": False} if "candidate_bias" in weights else {}
                yield _cell("gru", rows, weights, options), rows[0][0].parts


def _reset_after_biases(gates: Sequence[Gate], gated: Sequence[Term]) -> Weights | None:
    """`gated` are the biases that the reset gate multiplies, which come last in the candidate."""
    z, r, candidate = ([x.block for x in each.of_kind("bias") if x.block] for each in gates)
    if not (z or r or candidate):
        return {}
    if (len(candidate), len(gated)) != (2, 1) or len(z) != len(r) or len(z) not in (1, 2):
        return None
    if len(z) == 1:
        return _vectors({"bias": [*z, *r, candidate[0]], "candidate_bias": [candidate[1]]})
    for pair in (z, r):  # the order of a sum says nothing
        pair.sort(key=lambda x: (x.weight, x.row) != (candidate[0].weight, candidate[0].row))
    sources = paired_bias_sources(*zip(z, r, candidate, strict=True))
    return {"bias": sources} if sources else None


def _shared_readings(gates: Sequence[Gate], size: int) -> Iterator[Sequence[tuple[Rows, Rows]]]:
    """The readings in which all gates have the same input, and the same state."""
    for rows in product(*(readings(each.of_kind("product"), size) for each in gates)):
        if len({(x.parts, state.parts) for x, state in rows}) == 1:
            yield rows


def _joined_rows(
    x: Value, hidden: Value, blocks: Sequence[Block | None], units: int
) -> list[tuple[Rows, Rows]]:
    rows = []
    for each in blocks:
        if each is None or (count := row_count(each)) <= units:
            return []
        cut = count - units
        rows.append((Rows((x,), each, (0, cut)), Rows((hidden,), each, (cut, count))))
    return rows


def _cell(name: str, rows: Sequence[tuple[Rows, Rows]], extra: Weights, options: Any) -> Cell:
    inputs, states = zip(*rows, strict=True)
    weights = {"kernel": matrix_sources(inputs), "recurrent_kernel": matrix_sources(states)} | extra
    (first, last), (left, right) = inputs[0].span, inputs[0].block.columns
    options = ({} if "bias" in weights else {"bias": False}) | options
    constructor = call(f"nn.{name.upper()}Cell", last - first, right - left, **options)
    hidden = options.get("proj_size", right - left)
    sizes = (hidden, right - left) if name == "lstm" else (hidden,)
    dropout = tuple((dropout_options(rows) or {}).items())
    masks = frozenset(each.mask for each in (*inputs, *states) if each.mask)
    return Cell(name, constructor, weights, sizes, states[0].block.weight, dropout, masks)


def _biases(gates: Sequence[Gate]) -> Weights | None:
    """No weights if no gate has a bias, and None unless each has exactly one."""
    biases = [each.of_kind("bias") for each in gates]
    if not any(biases):
        return {}
    return _vectors({"bias": [_only_block(terms) for terms in biases]})


def _peepholes(gates: Sequence[Gate], seen: Sequence[Value]) -> Weights | None:
    i, f, g, o = (each.of_kind("peephole") for each in gates)
    if not (i or f or g or o):
        return {}
    if g or [[term.value for term in terms] for terms in (i, f, o)] != [[each] for each in seen]:
        return None
    return _vectors({name: [_only_block(x)] for name, x in zip(_PEEPHOLES, (i, f, o), strict=True)})


def _only_block(terms: Sequence[Term]) -> Block | None:
    return terms[0].block if len(terms) == 1 else None


def _vectors(blocks: dict[str, list[Block | None]]) -> Weights | None:
    found = {name: [b for b in some if b and b.row is None] for name, some in blocks.items()}
    return {name: vector_sources(some) for name, some in found.items()} if found == blocks else None


def _activations(candidate: Gate, opened: Gate | None = None) -> dict[str, Any]:
    return only_set(
        activation=candidate.activation != "tanh" and candidate.activation,
        recurrent_activation=opened and opened.activation != "sigmoid" and opened.activation,
    )


def _units(found: Gate) -> int:
    start, stop = found.origin[1]
    return stop - start


def _unclipped(value: Value) -> tuple[Value, float | None]:
    found = clipped(value)
    return (found[0], found[2]) if found and 0 < found[2] == -found[1] else (value, None)
