"""A cell's gates: their activations, what they read, and the parameters that their weights fill."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torchport.translation.code import code
from torchport.translation.ir import Value, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.recurrent.sums import (
    Block,
    Span,
    Term,
    is_last_axis,
    terms,
    widen,
    width,
)
from torchport_compat.mapping.transforms import Steps

_ACTIVATIONS = {
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "Relu": "relu",
    "Relu6": code("F.relu6"),
    "Elu": code("F.elu"),
    "Selu": code("ops.selu"),
    "Softplus": code("F.softplus"),
    "Softsign": code("F.softsign"),
}


class Gate(NamedTuple):
    """An activation of a sum."""

    activation: Any
    terms: tuple[Term, ...]
    origin: tuple[Value, Span]

    def of_kind(self, kind: str) -> list[Term]:
        return [term for term in self.terms if term.kind == kind]

    def has_only(self, *kinds: str) -> bool:
        return all(term.kind in kinds for term in self.terms)


class Rows(NamedTuple):
    """The rows of a block that multiply one input, which may come in parts."""

    parts: tuple[Value, ...]
    block: Block
    span: Span
    mask: Value | None = None


def gate(value: Value) -> Gate | None:
    """Read a `[batch, units]` value as a gate."""
    if value.rank != 2 or not (units := width(value)):
        return None
    whole, span = widen(value, (0, units))
    source: Value | None
    if whole.kind in _ACTIVATIONS:
        activation, source = _ACTIVATIONS[whole.kind], whole.op.inputs[0]
    else:
        activation, source = "hard_sigmoid", _before_hard_sigmoid(whole)
    found = source and terms(source, span)
    return Gate(activation, tuple(found), (whole, span)) if found else None


def orders(value: Value, kind: str) -> list[tuple[Value, Value]]:
    """The operands of a commutative op, in both orders. Nothing for another kind of op."""
    if value.kind != kind:
        return []
    left, right = value.op.inputs
    return [(left, right), (right, left)]


def clipped(value: Value) -> tuple[Value, Any, Any] | None:
    """What a value was before it was clipped to a constant range, and the range."""
    if value.kind == "ClipByValue":
        source, low, high = value.op.inputs
    elif value.kind == "Maximum" and value.op.inputs[0].kind == "Minimum":
        (source, high), low = value.op.inputs[0].op.inputs, value.op.inputs[1]
    else:
        return None
    bounds = uniform(low), uniform(high)
    return None if None in bounds else (source, *bounds)


def readings(products: Sequence[Term], size: int) -> Iterator[tuple[Rows, Rows]]:
    """The ways to take a gate's products as one of the input and one of a state of this size."""
    rows = [
        Rows((term.value,), term.block, (0, row_count(term.block)), term.mask)
        for term in products
        if term.value and term.block
    ]
    if len(rows) == 2:
        yield from ((x, state) for x, state in (rows, rows[::-1]) if state.span[1] == size)
    elif len(rows) == 1:
        (joined,), block, (_, count), mask = rows[0]
        if joined.kind != "ConcatV2" or count <= size or mask:
            return
        *parts, axis = joined.op.inputs
        if not is_last_axis(axis, joined) or len(parts) < 2:
            return
        if width(parts[-1]) in (size, None):
            cut = count - size
            yield Rows((*parts[:-1],), block, (0, cut)), Rows((parts[-1],), block, (cut, count))
        if width(parts[0]) == size:
            yield Rows((*parts[1:],), block, (size, count)), Rows((parts[0],), block, (0, size))


def dropout_options(rows: Sequence[tuple[Rows, Rows]]) -> dict[str, Any] | None:
    """The settings with which `nn.RNN` draws these gates' masks, or None if it cannot."""
    options, counts = {}, set()
    for name, side in zip(("dropout", "recurrent_dropout"), zip(*rows, strict=True), strict=True):
        masks = {each.mask for each in side}
        rates = {mask and uniform(mask.op.inputs[1]) for mask in masks}
        if len(rates) > 1:
            return None
        if None not in masks:
            options[name] = rates.pop()
            counts.add(len(masks))
    if counts <= {len(rows)}:
        return options
    return options | {"shared_dropout": True} if counts == {1} else None


def row_count(block: Block) -> int:
    return (block.weight.shape or [0])[0] or 0


def matrix_sources(gates: Sequence[Rows]) -> tuple[Source, ...]:
    """What fills a kernel whose columns are these gates, in order."""
    cuts = [
        () if rows.span == (0, row_count(rows.block)) else ({"slice": [0, *rows.span]},)
        for rows in gates
    ]
    return _sources([rows.block for rows in gates], cuts, axis=1)


def vector_sources(blocks: Sequence[Block]) -> tuple[Source, ...]:
    """What fills a bias or a peephole."""
    return _sources(blocks, [()] * len(blocks), axis=0)


def paired_bias_sources(first: Sequence[Block], second: Sequence[Block]) -> tuple[Source, ...]:
    """What fills a bias of two rows, if one weight holds both or one holds each. Else nothing."""
    if all(block.row is None for block in (*first, *second)):  # as in a frozen graph
        found = [vector_sources(blocks) for blocks in (first, second)]
        shaped = {"reshape": [1, -1]}
        pairs = enumerate(found) if all(len(sources) == 1 for sources in found) else ()
        return tuple(Source(x.value, (*x.steps, shaped), (0, n, n + 1)) for n, (x,) in pairs)
    rows = {(0, block.row) for block in first} | {(1, block.row) for block in second}
    whole = [[block._replace(row=None) for block in blocks] for blocks in (first, second)]
    if rows != {(0, 0), (1, 1)} or whole[0] != whole[1]:
        return ()
    return _sources(whole[0], [()] * len(first), axis=1)


def _sources(blocks: Sequence[Block], cuts: Sequence[Steps], axis: int) -> tuple[Source, ...]:
    units, start, sources = blocks[0].columns[1] - blocks[0].columns[0], 0, []
    pairs = zip(blocks, cuts, strict=True)
    for (weight, cut), run in groupby(pairs, lambda pair: (pair[0].weight, pair[1])):
        spans = [block.columns for block, _ in run]
        if sorted(spans) == [(at, at + units) for at in range(0, width(weight) or 0, units)]:
            order = [first // units for first, _ in spans]
            pieces = [
                (() if order == sorted(order) else ({"reorder": [axis, *order]},), len(spans))
            ]
        else:
            pieces = [(({"slice": [axis, *span]},), 1) for span in spans]
        for steps, count in pieces:
            region = None if count == len(blocks) else (axis, start, start + count * units)
            sources.append(Source(weight, (*cut, *steps), region))
            start += count * units
    return tuple(sources)


def _before_hard_sigmoid(value: Value) -> Value | None:
    source, *bounds = clipped(value) or (value,)
    for scaled, half in orders(source, "Add") if bounds == [0, 1] else ():
        for inner, slope in orders(scaled, "Mul"):
            if (uniform(half), uniform(slope)) == (0.5, 0.2):
                return inner
    return None
