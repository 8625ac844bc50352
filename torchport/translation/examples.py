"""Seeded inputs for a program. A graph does not say which sizes fit, so several are offered."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchport.translation.ir import Program, Value, uniform
from torchport.translation.shapes import hints
from torchport_compat.graph import Shape

MOST_ELEMENTS = 2**26  # in one input

_MOST_STEPS = 256
_SIZES = (8, 16, 32, 64, 224)


class Guess(NamedTuple):
    """How to fill in what a graph leaves free.

    Attributes:
        size: Of each free axis but the first.
        zoom: How much larger those are in all inputs after the first.
        batch: The size of a free first axis, or None to let it differ from turn to turn.
        lengths: Whether a vector of integers holds the lengths of sequences, or else labels.
        is_short: Whether to shorten a long second axis, over which a loop would take minutes.
    """

    size: int
    zoom: int
    batch: int | None
    lengths: bool
    is_short: bool = False


def guesses(program: Program, inputs: Sequence[Value]) -> Iterator[Guess]:
    """The guesses that give different inputs, the cheapest and likeliest first."""
    free = [x for x in inputs if x.shape is None or None in x.shape[1:]]
    has_vectors = any(x.rank in (1, None) and "int" in x.dtype for x in inputs)
    zooms = (1, 2, 3, 4) if sum(x.rank == 4 for x in free) > 1 else (1,)
    kinds = (True, False) if has_vectors else (True,)
    if any(op.kind == "While" for op in program.ops) and any(map(_is_long, inputs)):
        yield Guess(_SIZES[3], 1, None, True, is_short=True)
    for size, zoom, lengths in product(_SIZES if free else _SIZES[:1], zooms, kinds):
        yield Guess(size, zoom, None, lengths)
    # A graph may have its batch size built in, or time as its first axis.
    for batch, lengths in product(dict.fromkeys([_SIZES[0], 1, *_first_sizes(program)]), kinds):
        yield Guess(_SIZES[0], 1, batch, lengths)


def _is_long(value: Value) -> bool:
    return value.rank in (2, 3) and ((value.shape or ())[1] or 0) > _MOST_STEPS


def _first_sizes(program: Program) -> list[int]:
    made = (op.outputs[0] for op in program.ops if op.kind in ("Const", "Fill", "Reshape"))
    return sorted({x.shape[0] for x in made if x.shape and len(x.shape) > 1 and x.shape[0]})[:8]


def draw(program: Program, inputs: Sequence[Value], guess: Guess, turn: int) -> list[Tensor]:
    """Inputs for the first or the second turn, which differ in each free size."""
    generator, tensors = torch.Generator().manual_seed(turn), []
    size = guess.size + turn * (guess.size // 2 if guess.size < 32 else 32)
    batch = next((x.shape[0] for x in inputs if x.shape and x.shape[0]), guess.batch or 2 + turn)
    steps = next((x.shape[1] or size for x in inputs if x.shape and len(x.shape) > 1), size)
    steps = min(steps, size) if guess.is_short else steps
    for index, value in enumerate(inputs):
        free = size * (guess.zoom if index else 1)
        declared = expected_shape(program, value)
        declared = (None,) if declared is None else declared
        shape = [(free if axis else batch) if n is None else n for axis, n in enumerate(declared)]
        if guess.is_short and _is_long(value):
            shape[1] = size
        if math.prod(shape) > MOST_ELEMENTS:
            raise MemoryError(f"an input of {shape} is too large to try")
        numbers = torch.rand(shape, generator=generator)
        if value.dtype == "uint8":
            numbers = numbers * 255
        elif "int" in value.dtype and len(shape) <= 1 and guess.lengths:
            numbers = 1 + numbers * steps
            numbers.view(-1)[:1] = steps
        elif "int" in value.dtype or value.dtype == "bool":
            numbers = numbers.round()
        tensors.append(numbers.to(getattr(torch, value.dtype)))
    return tensors


def expected_shape(program: Program, value: Value) -> Shape:
    """The declared shape, with what the first layer says about its free axes."""
    shape: Any = value.shape
    if shape is not None and None not in shape[1:]:
        return value.shape
    for op in program.users.get(value, ()):
        other: Any = op.inputs[-1]
        is_applied = op.inputs[0] is value and other is not value and other.shape
        if is_applied and op.kind in ("MatMul", "Conv2D", "Conv3D", "DepthwiseConv2dNative"):
            sizes = list(shape or (None,) * other.rank)
            axis = 1 if op.attrs.get("data_format", "").startswith("NC") else -1
            sizes[axis] = sizes[axis] or other.shape[-1 if op.attrs.get("transpose_b") else -2]
            return tuple(sizes)
        if is_applied and op.kind == "Reshape" and shape is None and uniform(other) != -1:
            return tuple(None if size == -1 else size for size in hints(other) or [-1])
        if is_applied and op.kind == "Reshape" and (filled := _to_fit(shape, other)):
            return tuple(filled)
    return value.shape


def _to_fit(shape: Any, target: Value) -> list[int | None] | None:
    """With one free axis besides the batch, a constant new shape says how large that is."""
    if shape is None or shape[1:].count(None) != 1 or target.const is None:
        return None
    rest = (hints(target) or [])[1:]
    size, left = divmod(math.prod(rest), math.prod(n or 1 for n in shape[1:]))
    return [shape[0], *(n or size for n in shape[1:])] if rest and size > 0 and not left else None
