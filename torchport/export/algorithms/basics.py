"""The loops and numbers that the algorithms share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchport.export.control_flow.markers import as_tensor, loop
from torchport.export.errors import no_operator

Update = Callable[..., Sequence[Tensor]]


def repeat(step: Update, states: Sequence[Tensor], count: Any) -> list[Tensor]:
    """Run `states = step(index, *states)` `count` times, as one Loop. The index is a tensor."""
    return repeat_while(lambda *given: [as_tensor(True), *step(*given)], states, count)


def repeat_while(step: Update, states: Sequence[Tensor], limit: Any) -> list[Tensor]:
    """Like `repeat`, but `step` first returns a mask, and the loop ends when that is all false."""

    def turn(index: Any, current: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        unfinished, *following = step(as_tensor(index), *current)
        return unfinished.long().sum() > 0 if unfinished.dim() else unfinished, following, []

    return list(loop(turn, states, True, limit)[0])


def take(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """The slice at a loop's index, which keeps its axis."""
    return x.index_select(axis, index.reshape(1))


def named_result(function: str, parts: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The named tuple that a function of `torch.linalg` returns."""
    kind: type[tuple[Tensor, ...]] = getattr(torch.return_types, f"linalg_{function}")
    return kind([x.to(dtype) for x in parts])


def exact(value: float | Sequence[float]) -> Tensor:
    """A float64 constant. torch's exporter rounds a bare Python number to float32."""
    return torch.tensor(value, dtype=torch.float64)


def doubled(x: Tensor | float) -> Tensor:
    """A real operand in float64."""
    if isinstance(x, Tensor) and x.is_complex():
        raise no_operator("linear algebra on complex numbers")
    return exact(x) if isinstance(x, int | float) else as_tensor(x).double()
