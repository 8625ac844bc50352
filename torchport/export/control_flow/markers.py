"""The operators that stand for a branch or a loop in a trace."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.onnx.ops import symbolic, symbolic_multi_out

from torchport.export.control_flow.subgraphs import DOMAIN
from torchport_compat.torch_utils.torch_internals import assume

_NUMBERS = {
    torch.bool: bool | SymBool,
    torch.int64: int | SymInt,
    torch.float64: float | SymFloat,
}
_numbering = count()


class Unfollowable(RuntimeError):
    """A branch or a loop does something that ONNX's cannot."""


class Spec(NamedTuple):
    """A tensor's type and sizes. A size of None is known only when the model runs."""

    dtype: torch.dtype
    shape: Sequence[Any]


def as_tensor(value: Any) -> Tensor:
    """A tensor, or a number as one."""
    if isinstance(value, Tensor):
        return value
    for dtype, kind in _NUMBERS.items():
        if isinstance(value, kind):
            return torch.scalar_tensor(value, dtype=dtype)
    raise Unfollowable(f"a {type(value).__name__} changes in a branch or a loop")


def as_size(value: Tensor) -> Any:
    """A tensor that is known not to be negative, as a number."""
    size = value.item()
    assume(size >= 0)
    return size


def as_condition(value: Any) -> Tensor:
    return as_tensor(value).bool().reshape(())


def settled(condition: Any) -> bool | None:
    """Whether a condition holds, or None if that depends on the inputs."""
    if isinstance(condition, SymBool):
        if statically_known_true(condition):
            return True
        return False if statically_known_true(torch.sym_not(condition)) else None
    return None if isinstance(condition, Tensor | SymInt | SymFloat) else bool(condition)


def operator(
    kind: str, inputs: Sequence[Tensor], results: Sequence[Spec], **attributes: Any
) -> list[Tensor]:
    """An ONNX operator whose results may have sizes that the trace cannot know."""
    shapes = [[_stand_in(inputs[0]) if n is None else n for n in spec.shape] for spec in results]
    dtypes = [spec.dtype for spec in results]
    outputs = symbolic_multi_out(kind, inputs, attributes, dtypes=dtypes, shapes=shapes)
    return [*map(_measured, outputs, results)]


def _stand_in(anchor: Tensor) -> Any:
    """A size that only declares a shape. Nothing computes with it, so its node is dropped."""
    number: dict[str, Any] = {"number": next(_numbering)}
    return as_size(symbolic(f"{DOMAIN}::Size", [anchor], number, dtype=torch.int64, shape=[]))


def _measured(x: Tensor, spec: Spec) -> Tensor:
    """`x`, with its unknown sizes read from it. So it stays in the graph if only they are used."""
    if all(size is not None for size in spec.shape):
        return x
    found = symbolic("Shape", [x], dtype=torch.int64, shape=[x.dim()])
    shape = [as_size(found[axis]) if n is None else n for axis, n in enumerate(spec.shape)]
    return symbolic("Identity", [x], dtype=x.dtype, shape=shape)


def branch(
    condition: Any, then: Callable[[], Sequence[Any]], otherwise: Callable[[], Sequence[Any]]
) -> list[Any]:
    """The values that one of two functions gives. They are tensors or numbers."""
    return end_branch(start_branch(condition), then(), otherwise())


def start_branch(condition: Any) -> Tensor:
    inputs, results = [as_condition(condition)], [Spec(torch.bool, [])]
    return operator(f"{DOMAIN}::IfStart", inputs, results, number=next(_numbering))[0]


def end_branch(start: Tensor, values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """Choose between the results of two sides, which have both been traced since `start`."""
    first, second = [*map(as_tensor, values)], [*map(as_tensor, others)]
    specs = [_common(*pair) for pair in zip(first, second, strict=True)]
    results = operator(f"{DOMAIN}::IfEnd", [start, *first, *second], specs) if specs else []
    return [_like(a, b, result=c) for a, b, c in zip(values, others, results, strict=True)]


Turn = Callable[[Any, list[Any]], tuple[Any, list[Any], list[Tensor]]]


def loop(turn: Turn, initial: Sequence[Any], going: Any, limit: Any) -> tuple[Any, Any]:
    """Trace a loop. Return its final states, and what its turns gave, stacked.

    Args:
        turn: From its number and the states: whether to go on, new states, and tensors to stack.
        initial: The first states. They are tensors or numbers.
        going: Whether there is a first turn.
        limit: The number of turns, or None if only `turn` knows.
    """
    tensors = [*map(as_tensor, initial)]
    inputs = [as_tensor(2**62 if limit is None else limit), as_condition(going), *tensors]
    specs = [Spec(x.dtype, x.shape) for x in tensors]
    while True:  # a state whose size changes is traced again, without that size
        types = [Spec(torch.int64, []), *specs]
        number, *states = operator(f"{DOMAIN}::LoopStart", inputs, types, number=next(_numbering))
        index = as_size(number)
        held = [_like(a, result=b) for a, b in zip(initial, states, strict=True)]
        going, values, collected = turn(index, held)
        following = [*map(as_tensor, values)]
        wider = [_common(*pair) for pair in zip(specs, following, strict=True)]
        if _unknown(wider) == _unknown(specs):
            break
        specs = wider
    inputs = [number, as_condition(going), *following, *(x[None] for x in collected)]
    stacks = [Spec(x.dtype, [limit, 1, *x.shape]) for x in collected]
    results = operator(f"{DOMAIN}::LoopEnd", inputs, [*specs, *stacks]) if specs or stacks else []
    final = [_like(a, b, result=c) for a, b, c in zip(initial, values, results, strict=False)]
    # After no turn at all, ONNX Runtime knows none of the items' sizes.
    pairs = zip(results[len(specs) :], collected, strict=True)
    return final, [stack.reshape(stack.shape[0], *item.shape) for stack, item in pairs]


def is_same_size(one: Any, other: Any) -> bool:
    return one is not None and other is not None and statically_known_true(one == other)


def _common(one: Spec | Tensor, other: Tensor) -> Spec:
    if one.dtype != other.dtype or len(one.shape) != other.dim():
        raise Unfollowable("a variable's type or rank depends on a branch or a loop")
    pairs = zip(one.shape, other.shape, strict=True)
    return Spec(one.dtype, [a if is_same_size(a, b) else None for a, b in pairs])


def _unknown(specs: Sequence[Spec]) -> int:
    return sum(size is None for spec in specs for size in spec.shape)


def _like(*originals: Any, result: Tensor) -> Any:
    """A number again, if that is what it was."""
    return result if any(isinstance(x, Tensor) for x in originals) else result.item()
