"""How a variable's layout becomes a parameter's, as plain data that can be stored and undone.

A transform is `{"shape": the variable's shape, "steps": [{name: numbers}, ...]}`:

| Step | Numbers | Effect |
|---|---|---|
| `permute` | the axes | as `Tensor.permute` |
| `reshape` | the shape | as `Tensor.reshape` |
| `flip` | the axes | as `Tensor.flip` |
| `slice` | axis, start, stop | keeps a range |
| `reorder` | axis, then an order | cuts the axis into equal blocks and reorders them |
| `channels_first` | axis, channels[, start, stop, outer] | reorders a flattened feature map |
| `add` | start, stop, value | adds a constant to a range of the last axis |
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
Step = Mapping[str, Sequence[Any]]
Steps = tuple[Step, ...]
Transform = Mapping[str, Any]

STEP_NAMES = ("permute", "reshape", "flip", "slice", "reorder", "channels_first", "add")
TRANSPOSE: Step = {"permute": [1, 0]}


def to_torch(tensor: Tensor, transform: Transform) -> Tensor:
    """Put a tensor that is shaped like a TensorFlow variable into its parameter's layout.

    Constants (`add`) are left out, so that this suits masks and optimizer slots too.

    Args:
        tensor: A tensor that is shaped like the variable.
        transform: The variable's `shape`, and the `steps` that turn it into the parameter.

    Returns:
        The tensor in torch's layout.

    Example:
        >>> to_torch(torch.zeros(2, 3), {"shape": [2, 3], "steps": [{"permute": [1, 0]}]}).shape
        torch.Size([3, 2])
    """
    return run_steps(tensor, layout_only(transform["steps"]))


def to_tensorflow(tensor: Tensor, transform: Transform) -> Tensor:
    """Undo `to_torch`.

    Args:
        tensor: A tensor that is shaped like the parameter.
        transform: The variable's `shape`, and the `steps` that turn it into the parameter.

    Returns:
        The tensor in TensorFlow's layout. If the parameter was cut from a larger variable, it is
        only that part.

    Example:
        >>> transposed = {"shape": [2, 3], "steps": [{"permute": [1, 0]}]}
        >>> to_tensorflow(torch.zeros(3, 2), transposed).shape
        torch.Size([2, 3])
    """
    steps = layout_only(transform["steps"])
    shapes = [tuple(transform["shape"])]
    for step in steps[:-1]:
        shapes.append(shape_after(shapes[-1], [step]))
    for step, shape in reversed(list(zip(steps, shapes, strict=False))):
        ((name, numbers),) = step.items()
        if name == "permute":
            tensor = tensor.permute(_inverse(numbers))
        elif name == "reshape":
            tensor = tensor.reshape(shape)
        elif name == "flip":
            tensor = tensor.flip(list(numbers))
        elif name == "reorder":
            tensor = _reorder(tensor, numbers[0], *_inverse(numbers[1:]))
        elif name == "channels_first":
            tensor = _move_channels(tensor, *numbers, undo=True)
        else:
            break  # a slice: what came before it concerns the whole variable
    return tensor


def run_steps(tensor: Tensor, steps: Iterable[Step]) -> Tensor:
    """Apply the steps in turn. The result may be a view of `tensor`, which is never changed."""
    for step in steps:
        ((name, numbers),) = step.items()
        if name == "slice":
            axis, start, stop = numbers
            tensor = tensor.narrow(axis, start, stop - start)
        elif name == "reorder":
            tensor = _reorder(tensor, *numbers)
        elif name == "channels_first":
            tensor = _move_channels(tensor, *numbers)
        elif name == "add":
            start, stop, value = numbers
            tensor = tensor.clone()
            tensor.narrow(-1, start, stop - start).add_(value)
        elif name == "permute":
            tensor = tensor.permute(list(numbers))
        elif name == "reshape":
            tensor = tensor.reshape(list(numbers))
        elif name == "flip":
            tensor = tensor.flip(list(numbers))
        else:
            raise ValueError(f"there is no step called {name!r}")
    return tensor


def shape_after(shape: Shape, steps: Iterable[Step]) -> Shape:
    """The shape that the steps give, found without any data."""
    return tuple(run_steps(torch.zeros((), dtype=torch.int8).expand(shape), steps).shape)


def layout_only(steps: Iterable[Step]) -> Steps:
    """The steps that move values without changing them."""
    return tuple(step for step in steps if "add" not in step)


def permute(axes: Sequence[int]) -> Steps:
    """A `permute` step, or none if it would do nothing."""
    return () if list(axes) == sorted(axes) else ({"permute": list(axes)},)


def reshape(old: Shape, new: Shape) -> Steps:
    """A `reshape` step, or none if it would do nothing."""
    return () if old == new else ({"reshape": list(new)},)


def describe(steps: Iterable[Step]) -> str:
    """The steps in a few words, for reports."""
    parts = [
        "transpose" if step == TRANSPOSE else f"{name}({', '.join(map(str, numbers))})"
        for step in steps
        for name, numbers in step.items()
    ]
    return ", ".join(parts) or "as stored"


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda index: order[index] % len(order))


def _reorder(tensor: Tensor, axis: int, *order: int) -> Tensor:
    if sorted(order) != list(range(len(order))):
        raise ValueError(f"{list(order)} does not name each block once")
    blocks = tensor.unflatten(axis, (len(order), -1)).unbind(axis % tensor.ndim)
    return torch.cat([blocks[index] for index in order], axis)


def _move_channels(
    tensor: Tensor,
    axis: int,
    channels: int,
    start: int = 0,
    stop: int | None = None,
    outer: int = 1,
    *,
    undo: bool = False,
) -> Tensor:
    """Read a range of `axis` as [outer, positions, channels], and swap the last two."""
    axis %= tensor.ndim
    length = (tensor.shape[axis] if stop is None else stop) - start
    sizes = (outer, channels, -1) if undo else (outer, -1, channels)
    moved = tensor.narrow(axis, start, length).unflatten(axis, sizes).transpose(axis + 1, axis + 2)
    result = tensor.clone(memory_format=torch.contiguous_format)
    result.narrow(axis, start, length).view(moved.shape).copy_(moved)
    return result
