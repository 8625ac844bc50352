"""Trees: values nested in dictionaries, lists, tuples and dataclasses, as batches are."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport_compat.errors import ConfigError

# The way to a leaf: keys and field names as text, and positions as numbers from 0.
KeyPath = tuple[str | int, ...]
IsLeaf = Callable[[Any], bool] | None

_ARRAYS = (Tensor, np.ndarray)


def leaves(tree: Any, is_leaf: IsLeaf = None) -> Iterator[Any]:
    """Everything in `tree` that is not a container, or that `is_leaf` accepts, in order."""
    if (children := _children(tree, is_leaf)) is None:
        yield tree
    else:
        for child in children:
            yield from leaves(child, is_leaf)


def tensors(tree: Any) -> Iterator[Tensor]:
    """The leaves that are tensors."""
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Tensor))


def leaves_with_paths(tree: Any, root: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each leaf, after the way to it.

    Example:
        >>> list(leaves_with_paths({"x": [7, 8]}))
        [(('x', 0), 7), (('x', 1), 8)]
    """
    if (children := _children(tree)) is None:
        yield root, tree
    else:
        for key, child in zip(_keys(tree), children, strict=True):
            yield from leaves_with_paths(child, (*root, key))


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Rebuild `tree` with `function` applied to each leaf. Any mapping becomes a `dict`.

    Example:
        >>> map_leaves(abs, {"x": (-1, [-2])})
        {'x': (1, [2])}
    """
    if (children := _children(tree, is_leaf)) is None:
        return function(tree)
    return _rebuild(tree, [map_leaves(function, child, is_leaf) for child in children])


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """`map_leaves` for tensors and NumPy arrays alone."""
    if isinstance(tree, _ARRAYS):
        return function(tree)
    if (children := _children(tree)) is None:
        return tree
    return _rebuild(tree, [map_arrays(function, child) for child in children])


def concatenate(batches: Sequence[Any], *, remedy: str, stack_scalars: bool = False) -> Any:
    """One batch that has the examples of all, in order. A list of texts has one per example.

    Args:
        batches: Trees of one structure.
        remedy: The sentence that ends the error, if they cannot be joined.
        stack_scalars: Whether single values become an array. Otherwise they have to be equal.

    Example:
        >>> concatenate([{"x": np.array([1, 2])}, {"x": np.array([3])}], remedy="Pad them.")
        {'x': array([1, 2, 3])}
    """

    def refuse(what: str) -> ConfigError:
        return ConfigError(f"The batches cannot be joined, since they hold {what}. {remedy}")

    def join(parts: Sequence[Any]) -> Any:
        first = parts[0]
        if all(map(_is_texts, parts)):
            return type(first)(text for part in parts for text in part)
        keys = [None if _children(part) is None else set(_keys(part)) for part in parts]
        if any(other != keys[0] for other in keys):
            raise refuse("different keys, or lists of different lengths")
        if isinstance(first, Mapping):
            return {key: join([part[key] for part in parts]) for key in first}
        if keys[0] is not None:
            columns = zip(*(_children(part) or () for part in parts), strict=True)
            return _rebuild(first, [join(column) for column in columns])
        if first is None or not (stack_scalars or np.ndim(first)):
            if any(part is not first and part != first for part in parts):
                raise refuse(f"the single values {list(parts)}")
            return first
        if len({np.shape(part)[1:] for part in parts}) > 1:
            raise refuse(f"arrays of shapes {sorted({tuple(np.shape(part)) for part in parts})}")
        if isinstance(first, Tensor):
            return torch.cat([torch.atleast_1d(part) for part in parts])
        return np.concatenate([np.atleast_1d(part) for part in parts])

    return join(batches)


def _is_texts(node: Any) -> bool:
    is_list = type(node) in (list, tuple) and len(node) > 0
    return is_list and all(isinstance(item, str | bytes) for item in node)


def _children(node: Any, is_leaf: IsLeaf = None) -> Iterable[Any] | None:
    if is_leaf is not None and is_leaf(node):
        return None
    if isinstance(node, (tuple, list)):
        return node
    if isinstance(node, _ARRAYS):  # the usual leaves skip the slower tests
        return None
    if isinstance(node, Mapping):
        return node.values()
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def _keys(node: Any) -> Iterable[str | int]:
    if isinstance(node, (tuple, list)):
        return getattr(node, "_fields", None) or range(len(node))
    if isinstance(node, Mapping):
        return map(str, node)
    return [field.name for field in dataclasses.fields(node)]


def _rebuild(node: Any, children: list[Any]) -> Any:
    if isinstance(node, (tuple, list)):
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if isinstance(node, Mapping):
        return dict(zip(node, children, strict=True))
    rebuilt = copy.copy(node)
    for field, child in zip(dataclasses.fields(node), children, strict=True):
        object.__setattr__(rebuilt, field.name, child)  # it may be frozen
    return rebuilt
