"""Which axes of the inputs are dynamic, what they are called, and inputs of other sizes."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchport.export.errors import ExportError
from torchport.export.naming import check_known, unused_name
from torchport_compat.errors import ConfigError

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]
Place = tuple[str, int]  # an input's name and one of its axes
Size = int | str  # fixed, or a symbol

_BATCH = "batch"
_SPACE = ("depth", "height", "width")


@dataclass(frozen=True)
class Request:
    """The wish that one axis of one input be dynamic.

    Attributes:
        name: What to call it.
        shared: Whether all axes of this name are one and the same, whatever the trace finds.
        required: Whether it is an error if the module fixes its size.
    """

    name: str
    shared: bool = False
    required: bool = True


@dataclass(frozen=True)
class Axis:
    """A dynamic axis of the ONNX model, and all the places in the inputs where it appears."""

    name: str
    places: tuple[Place, ...]
    symbols: frozenset[str]

    def __str__(self) -> str:
        return _describe(self.places[0], self.name)


def request_axes(
    examples: Mapping[str, Tensor],
    dynamic_axes: DynamicAxes,
    *,
    dynamic_batch: bool,
    transposed: Collection[str],
) -> dict[Place, Request]:
    """Add the batch to the axes that the user asked for, and name them all."""
    if not isinstance(dynamic_axes, Mapping):
        raise ConfigError(f"dynamic_axes must look like {{'x': [0, 1]}}, not {dynamic_axes!r}.")
    check_known(dynamic_axes, list(examples), "dynamic_axes")
    wishes = {
        name: _normalize(name, examples[name].dim(), axes) for name, axes in dynamic_axes.items()
    }
    batch_size = _batch_size(examples, wishes)
    requests = {}
    for name, example in examples.items():
        axes = wishes.get(name, {})
        implied = dynamic_batch and example.dim() and (axes or name not in wishes)
        is_batch = _BATCH not in axes.values() and example.shape[:1] == (batch_size,)
        if is_batch and (implied or 0 in axes):
            requests[name, 0] = Request(_BATCH, shared=True)
        elif implied and _BATCH not in axes.values():
            requests[name, 0] = Request(f"{name}_rows", required=0 in axes)
        unnamed = [axis for axis in sorted(axes) if (name, axis) not in requests]
        labels = _default_names(unnamed, example.dim())
        for axis, label in axes.items():
            place = (name, _channels_last(axis, example.dim()) if name in transposed else axis)
            if label:
                requests[place] = Request(label, shared=True)
            elif axis in labels:
                requests[place] = Request(labels[axis])
    _check_shared_sizes(examples, requests)
    return requests


def resolve_axes(
    requests: Mapping[Place, Request], traced: Mapping[str, Sequence[Size]]
) -> list[Axis]:
    """Join the places that the user or the trace says are equal into axes."""
    groups: list[tuple[list[Place], set[str]]] = []
    for place, request in requests.items():
        size = traced[place[0]][place[1]]
        if isinstance(size, int):
            if request.required:
                raise ExportError(
                    f"The module fixes {_describe(place, request.name)} at {size}, so it cannot "
                    "be dynamic. Look for a layer of a fixed size, a constant in a reshape, int() "
                    "of a size, len(x) where x.shape[0] would do, "
                    "or a Python loop over the axis (use torchport.nn.RNN). "
                    + _how_to_fix(place, request.name)
                )
            continue
        places, keys = [place], {size, f"name {request.name}"} if request.shared else {size}
        for group in [group for group in groups if group[1] & keys]:
            groups.remove(group)
            places, keys = group[0] + places, group[1] | keys
        groups.append((places, keys))
    order = list(requests)
    axes: list[Axis] = []
    for places, _ in sorted(groups, key=lambda group: min(map(order.index, group[0]))):
        places.sort(key=lambda place: (not requests[place].shared, order.index(place)))
        first = requests[places[0]]
        taken = [axis.name for axis in axes]
        taken += [other.name for other in requests.values() if other.shared and not first.shared]
        name = first.name if first.name not in taken else f"{places[0][0]}_{first.name}"
        symbols = frozenset(str(traced[input_name][axis]) for input_name, axis in places)
        axes.append(Axis(unused_name(name, taken), tuple(places), symbols))
    return axes


def resized(
    examples: Mapping[str, Tensor], sizes: Mapping[Place, int], *, vary: bool = False
) -> dict[str, Tensor]:
    """Cut or repeat the examples along some axes. Repeating keeps indices and lengths valid.

    With `vary`, floats that are added shrink at random, so that no two rows are alike.
    """
    tensors = dict(examples)
    for (name, axis), size in sizes.items():
        old = tensors[name].shape[axis]
        repeated = torch.cat([tensors[name]] * math.ceil(size / old), axis)
        tensor = repeated.narrow(axis, 0, size).contiguous()
        if vary and size > old and tensor.is_floating_point():
            added = tensor.narrow(axis, old, size - old)
            added *= torch.empty_like(added).uniform_(0.5, 1)
        tensors[name] = tensor
    return tensors


def fixed_remedy(axis: Axis) -> str:
    """The sentence that says how to give up on a dynamic axis."""
    return _how_to_fix(axis.places[0], axis.name)


def _how_to_fix(place: Place, name: str) -> str:
    if name == _BATCH:
        return (
            f"To export it at a fixed size, pass dynamic_batch=False, or "
            f"dynamic_axes={{{place[0]!r}: []}} for this input alone."
        )
    return "To export it at a fixed size, leave it out of dynamic_axes."


def _describe(place: Place, name: str) -> str:
    return f"axis {place[1]} ({name!r}) of the input {place[0]!r}"


def _normalize(name: str, rank: int, axes: Iterable[int] | int) -> dict[int, str | None]:
    labels = axes if isinstance(axes, Mapping) else {}
    numbers = list(axes) if isinstance(axes, Iterable) else [axes]
    for axis in numbers:
        if not isinstance(axis, int) or not -rank <= axis < rank:
            raise ConfigError(f"The input {name!r} has {rank} axes, so it has no axis {axis!r}.")
    return {axis % rank: labels.get(axis) for axis in numbers}


def _batch_size(
    examples: Mapping[str, Tensor], wishes: Mapping[str, Mapping[int, str | None]]
) -> int | None:
    places = [(name, a) for name, axes in wishes.items() for a in axes if axes[a] == _BATCH]
    places += [(n, 0) for n, example in examples.items() if example.dim() and wishes.get(n, True)]
    return next((examples[name].shape[axis] for name, axis in places), None)


def _default_names(axes: Sequence[int], rank: int) -> dict[int, str]:
    if len(axes) == 1 and rank < 4:
        return {axes[0]: "length"}
    if rank > 3 and all(max(2, rank - 3) <= axis for axis in axes):
        return {axis: _SPACE[axis - rank] for axis in axes}
    if len(axes) in (2, 3):
        return dict(zip(axes, _SPACE[-len(axes) :], strict=True))
    return {axis: "length" if len(axes) == 1 else f"axis{axis}" for axis in axes}


def _channels_last(axis: int, rank: int) -> int:
    return [0, rank - 1, *range(1, rank - 1)][axis]


def _check_shared_sizes(examples: Mapping[str, Tensor], requests: Mapping[Place, Request]) -> None:
    sizes: dict[str, int] = {}
    for place, request in requests.items():
        size = examples[place[0]].shape[place[1]]
        if size == 0:
            raise ConfigError(f"The example is empty along {_describe(place, request.name)}.")
        if request.shared and sizes.setdefault(request.name, size) != size:
            raise ConfigError(
                f"Axes called {request.name!r} must be equal, but the examples have the sizes "
                f"{sizes[request.name]} and {size}. Give them different names."
            )
