"""A variable in TensorFlow's layout, put together from the parameters that layers made of it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.layers import Layer, Source
from torchport.translation.lowering.table import Unsupported
from torchport.translation.writing.statements import Member
from torchport_compat.mapping.transforms import Shape, Step, Steps, shape_after

Homes = dict[Value, list[tuple[Layer, str, Source]]]


def find_homes(ops: Iterable[Op]) -> Homes:
    """For each variable in a layer, the parameters that it fills."""
    homes: Homes = defaultdict(list)
    for layer in dict.fromkeys(layer for op in ops for layer in op.attrs.get("layers", ())):
        for key, parts in layer.weights.items():
            for source in parts:
                homes[source.value].append((layer, key, source))
    return dict(homes)


def view(variable: Value, homes: Homes) -> Any:
    """The expression for a variable or a stored constant."""
    if variable not in homes:
        return Member(variable)
    pieces = []
    for layer, key, source in homes[variable]:
        path = "".join(f"[{part}]" if part.isdigit() else f".{part}" for part in key.split("."))
        piece = code("{}" + path, Member(layer))
        if source.region:
            axis, start, stop = source.region
            piece = code("{}.narrow({}, {}, {})", piece, axis, start, stop - start)
        pieces.append((piece, source.steps))
    shape: Any = variable.shape
    return _undo(pieces, shape)


def _undo(pieces: Sequence[tuple[Code, Steps]], shape: Shape) -> Code:
    groups: dict[str, list[tuple[Code, Steps]]] = defaultdict(list)
    for piece, steps in pieces:
        if not steps:
            return piece
        groups[repr(steps[0])].append((piece, steps))
    parts = []
    for group in groups.values():
        step = group[0][1][0]
        inner = _undo([(piece, steps[1:]) for piece, steps in group], shape_after(shape, [step]))
        if "slice" not in step:
            return _undo_step(inner, step, shape)
        parts.append((tuple(step["slice"]), inner))
    parts.sort(key=lambda part: part[0])
    axes, starts, stops = zip(*(bounds for bounds, _ in parts), strict=True)
    if len(set(axes)) > 1 or (*starts, shape[axes[0]]) != (0, *stops):
        raise Unsupported("it reads a variable that layers hold only in part")
    return call("torch.cat", [inner for _, inner in parts], dim=axes[0])


def _undo_step(piece: Code, step: Step, shape: Shape) -> Code:
    ((name, numbers),) = step.items()
    if name == "permute":
        back = _inverse(numbers)
        return code("{}.T", piece) if back == [1, 0] else _method(piece, "permute", back)
    if name == "reshape":
        return code("{}.reshape({})", piece, list(shape))
    if name == "flip":
        return _method(piece, "flip", numbers)
    if name == "reorder":
        axis, back = numbers[0] % len(shape), _inverse(numbers[1:])
        blocks = [code("{}.chunk({}, {})[{}]", piece, len(back), axis, index) for index in back]
        return call("torch.cat", blocks, dim=axis)
    raise Unsupported(f"it reads a variable that a layer holds after the step {name}")


def _method(piece: Code, name: str, numbers: Sequence[int]) -> Code:
    return code(f"{{}}.{name}({', '.join(['{}'] * len(numbers))})", piece, *numbers)


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda index: order[index])
