"""Sorting loose tensors into layers by their names and shapes.

This serves a checkpoint's variables and a module's bare parameters alike.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torchport_compat.mapping.layers import LayerKind, squeeze
from torchport_compat.mapping.names import NameParts, split_role, tokens
from torchport_compat.mapping.transforms import Shape


@dataclass
class TensorGroup:
    """A layer's path, the scope that its tensors lie in, and their names by role."""

    path: NameParts
    scope: NameParts
    tensors: dict[str, str] = field(default_factory=dict)
    has_beta: bool = False

    @property
    def kind(self) -> LayerKind:
        if "recurrent" in self.tensors and "kernel" in self.tensors:
            return LayerKind.RECURRENT
        if not self.tensors.keys().isdisjoint({"kernel", "recurrent", "depthwise", "pointwise"}):
            return LayerKind.KERNEL
        is_norm = self.has_beta or "scale" in self.tensors or len(self.tensors) > 1
        return LayerKind.NORM if is_norm else LayerKind.TENSOR


def group_tensors(
    paths: Mapping[str, NameParts], shapes: Mapping[str, Shape], order: Callable[[str], Any]
) -> list[TensorGroup]:
    """Group tensors into layers.

    Args:
        paths: Each tensor's name, in parts.
        shapes: Each tensor's shape.
        order: A sort key that puts the tensors of one scope in the order they were made.
    """
    groups: dict[NameParts, TensorGroup] = {}
    loners = []
    for name in sorted(paths, key=order):
        *parts, leaf = paths[name]
        scope = tuple(parts)
        role, rest = split_role(leaf)
        role = _role_for(role, shapes[name])
        repeats_scope = bool(scope) and tokens(rest) == tokens(scope[-1])
        path = (*scope, rest) if rest and not repeats_scope else scope
        group = groups.setdefault(path, TensorGroup(path, scope)) if role else None
        if group is None or role in group.tensors:
            loners.append(TensorGroup(paths[name], scope, {role: name}))
        else:
            group.tensors[role] = name
            group.has_beta |= not {"beta", "offset"}.isdisjoint(tokens(leaf))
    for group in groups.values():
        loners += _split_off_unrelated(group, paths, shapes)
    found = [*groups.values(), *loners]
    for group in (group for group in found if group.kind is LayerKind.TENSOR):
        (name,) = group.tensors.values()
        if len(squeeze(shapes[name])) > 1:  # a matrix that happens to be called `B`
            group.tensors = {"kernel": name}
    return _attach_biases(found, shapes, order)


def _role_for(named: str | None, shape: Shape) -> str:
    if not shape:
        return ""
    if len(shape) > 1:
        return named or "kernel"
    return "scale" if named == "kernel" else named or ""


def _split_off_unrelated(
    group: TensorGroup, paths: Mapping[str, NameParts], shapes: Mapping[str, Shape]
) -> list[TensorGroup]:
    """Take from a kernel's group what cannot be its own, such as a norm in the same scope."""
    if group.kind is not LayerKind.KERNEL:
        return []
    tensors = group.tensors
    norm: dict[str, str] = {
        role: tensors.pop(role) for role in ("scale", "mean", "variance") if role in tensors
    }
    bias, kernel = tensors.get("bias"), tensors.get("kernel")
    if bias and group.has_beta:
        norm["bias"] = tensors.pop("bias")
    shed = [TensorGroup((*group.path, "norm"), group.scope, norm, group.has_beta)] if norm else []
    if bias and kernel and "bias" in tensors:
        sizes = (*shapes[kernel], math.prod(shapes[kernel][-2:]))
        if math.prod(shapes[bias]) not in sizes:
            shed.append(TensorGroup(paths[bias], group.scope, {"bias": tensors.pop("bias")}))
    return shed


def _attach_biases(
    groups: list[TensorGroup], shapes: Mapping[str, Shape], order: Callable[[str], Any]
) -> list[TensorGroup]:
    """Give kernels the lone vectors of their scope, as with `Variable` and `Variable_1`.

    Only where a scope has as many vectors of a size as it has kernels that lack one.
    """
    kernels, vectors = defaultdict(list), defaultdict(list)
    for group in groups:
        (role, name), *others = group.tensors.items()
        if not others and role == "kernel":
            kernels[group.scope, shapes[name][-1]].append(group)
        elif not others and role in ("bias", "") and _may_be_bias(group, shapes[name]):
            vectors[group.scope, math.prod(shapes[name])].append(group)
    for key, found in vectors.items():
        if len(found) == len(kernels[key]):
            for side in (found, kernels[key]):
                side.sort(key=lambda group: order(next(iter(group.tensors.values()))))
            for kernel, vector in zip(kernels[key], found, strict=True):
                kernel.tensors["bias"] = vector.tensors.popitem()[1]
    return [group for group in groups if group.tensors]


def _may_be_bias(group: TensorGroup, shape: Shape) -> bool:
    is_unnamed = tokens(group.path[-1] if group.path else "")[:1] == ("variable",)
    is_bias = "bias" in group.tensors and not group.has_beta
    return bool(shape) and len(squeeze(shape)) <= 1 and (is_bias or is_unnamed)
