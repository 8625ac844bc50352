"""Carrying out a plan: reading each variable and laying it out as its parameter."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.errors import CheckpointError
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.transforms import (
    Shape,
    layout_only,
    run_steps,
    shape_after,
    to_tensorflow,
)


def read_tensor(checkpoint: Mapping[str, NDArray[Any]], name: str) -> Tensor:
    array = checkpoint[name]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    if array.dtype.kind not in "biufc":
        raise CheckpointError(f"{name} does not hold numbers, so no parameter can take it.")
    return torch.from_numpy(array)


def can_read_into(target: Tensor, matches: Sequence[Match], shape: Shape) -> bool:
    """Whether one variable of this shape becomes `target` by at most reordering its axes."""
    match, *others = matches
    is_whole = not (others or match.region) and all("permute" in step for step in match.steps)
    return is_whole and target.is_cpu and shape_after(shape, match.steps) == target.shape


def read_into(target: Tensor, match: Match, checkpoint: Checkpoint, name: str) -> None:
    """Fill `target` a block at a time from `name`, which is laid out like the match's variable."""
    view = to_tensorflow(target.detach(), match.transform)
    for region, block in checkpoint.blocks(name):
        view[region].copy_(read_tensor({name: block}, name))


def by_parameter(matches: Iterable[Match]) -> dict[str, list[Match]]:
    found = defaultdict(list)
    for match in matches:
        found[match.parameter].append(match)
    return dict(found)


def assemble(
    matches: Sequence[Match],
    read: Callable[[str], Tensor],
    rest: Tensor,
    *,
    constants: bool = False,
) -> Tensor:
    """Put together the value of one parameter, or of a mask or a slot that goes with it.

    Args:
        matches: The parameter's matches.
        read: Gives the tensor for a variable's name.
        rest: The values for any part that no match fills. It is not changed.
        constants: Whether to add the steps' constants, as only the weights themselves need.
    """
    result = None
    for match in matches:
        steps = match.steps if constants else layout_only(match.steps)
        piece = run_steps(read(match.variable), steps)
        if len(matches) == 1 and match.region is None:
            return piece
        result = rest.detach().to("cpu", copy=True) if result is None else result
        axis, start, stop = match.region or (0, 0, len(result))
        part = result.narrow(axis, start, stop - start)
        part.copy_(part + piece if match.adds else piece)
    return rest if result is None else result
