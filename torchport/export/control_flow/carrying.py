"""Branches and loops whose variables may be lists, each of which passes through as one tensor.

ONNX needs the type and rank of that tensor even while the list is empty. A branch takes them from
its other side. A loop finds them in a first trace, which is then dropped.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from torchport.export.control_flow import markers
from torchport.export.control_flow.lists import NotCollectable, StackedList, is_list
from torchport.export.control_flow.markers import Spec, Turn, Unfollowable
from torchport.export.control_flow.ragged import RaggedItems
from torchport_compat.torch_utils.torch_internals import size_symbols

Side = Callable[[], Sequence[Any]]

# In a first trace, the errors of the branches that may have read a list too early
_postponed: ContextVar[list[Exception] | None] = ContextVar("postponed", default=None)


class _TypesFound(Exception):
    """A loop has to be traced again."""


class _RaggedFound(Exception):
    """A loop has to be traced again, with one more state."""


def branch(condition: Any, then: Side, otherwise: Side) -> list[Any]:
    """The values that one of two functions gives."""
    start, postponed = markers.start_branch(condition), _postponed.get()
    sides: list[Sequence[Any]] = []
    for side in (then, otherwise):
        try:
            sides.append(side())
        except Exception as error:
            is_last_chance = side is otherwise and not sides
            if postponed is None or is_last_chance or isinstance(error, NotCollectable):
                raise
            postponed.append(error)
    results = list(sides[0])
    pairs = {}
    for index, (one, other) in enumerate(zip(sides[0], sides[-1], strict=True)):
        if one is other:
            continue
        if postponed is not None and (one is None or other is None):
            postponed.append(Unfollowable("a variable is None on one side of a branch"))
            results[index] = other if one is None else one
        else:
            pairs[index] = _alike(one, other)
    first, second = ([_packed(pair[side]) for pair in pairs.values()] for side in (0, 1))
    for index, value in zip(pairs, markers.end_branch(start, first, second), strict=True):
        results[index] = _unpacked(value, pairs[index][0])
    return results


def loop(turn: Turn, initial: Sequence[Any], going: Any, limit: Any) -> tuple[Any, Any]:
    """`markers.loop`, with lists among the states, and `RaggedItems` for what it cannot stack.

    Such items are joined into a further state, and their shapes are stacked in their place.
    """
    count, outer = len(initial), size_symbols()
    ragged: dict[int, Spec] = {}

    def joining_turn(index: Any, states: list[Any]) -> tuple[Any, list[Any], list[Tensor]]:
        again, values, collected = turn(index, states[:count])
        known = len(ragged)
        for place, item in enumerate(collected):
            sizes = [size if free_symbols(size) <= outer else None for size in item.shape]
            if place in ragged or any(size is None for size in sizes):
                ragged[place] = Spec(item.dtype, sizes)
        if len(ragged) > known:
            raise _RaggedFound
        for place, joined in zip(ragged, states[count:], strict=True):
            values.append(torch.cat([joined, collected[place].flatten()]))
            collected[place] = torch.stack([*map(markers.as_tensor, collected[place].shape)])
        return again, values, collected

    while True:
        with suppress(_RaggedFound):
            empty = [torch.zeros(0, dtype=spec.dtype) for spec in ragged.values()]
            final, stacks = _loop_with_lists(joining_turn, [*initial, *empty], going, limit)
            for (place, spec), joined in zip(ragged.items(), final[count:], strict=True):
                stacks[place] = RaggedItems.split(joined, stacks[place], spec.shape)
            return final[:count], stacks


def _loop_with_lists(turn: Turn, initial: Sequence[Any], going: Any, limit: Any) -> tuple[Any, Any]:
    starts = [StackedList.of(x) if is_list(x) else x for x in initial]

    def packed_turn(index: Any, states: list[Any]) -> tuple[Any, list[Any], list[Tensor]]:
        blanks = sum(map(_is_blank, starts))
        with _postponing(blanks > 0) as errors:
            again, values, collected = turn(index, [*map(_unpacked, states, starts)])
        pairs = [*map(_alike, starts, values)]
        starts[:] = [start for start, _ in pairs]
        if sum(map(_is_blank, starts)) < blanks:
            raise _TypesFound
        if errors:
            raise errors[0]
        return again, [_packed(value) for _, value in pairs], collected

    while True:
        with suppress(_TypesFound):
            final, stacks = markers.loop(packed_turn, [*map(_packed, starts)], going, limit)
            return [*map(_unpacked, final, starts)], stacks


@contextmanager
def _postponing(is_first_trace: bool) -> Iterator[list[Exception]]:
    errors: list[Exception] = []
    token = _postponed.set(errors if is_first_trace else _postponed.get())
    try:
        yield errors
    finally:
        _postponed.reset(token)


def _alike(one: Any, other: Any) -> tuple[Any, Any]:
    if is_list(one) != is_list(other):
        raise Unfollowable("whether a variable is a list depends on a branch or a loop")
    if not is_list(one):
        return one, other
    one, other = StackedList.of(one), StackedList.of(other)
    return one.typed_like(other), other.typed_like(one)


def _is_blank(value: Any) -> bool:
    return isinstance(value, StackedList) and value.is_blank


def _packed(value: Any) -> Any:
    if not isinstance(value, StackedList):
        return value
    return value.length if value.is_blank else value.stack()


def _unpacked(value: Any, like: Any) -> Any:
    if not isinstance(like, StackedList):
        return value
    return StackedList(value) if like.is_blank else StackedList(value.shape[0], value)
