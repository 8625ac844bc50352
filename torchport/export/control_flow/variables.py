"""A call's variables, and what a branch or a loop may change in place."""

import ast
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

from torch import Tensor, nn

from torchport.export.control_flow.lists import StackedList, is_list
from torchport.export.control_flow.markers import Unfollowable
from torchport.export.control_flow.source import augmented, changes_attribute, filled
from torchport_compat.torch_utils.torch_internals import count_writes


class Variables(dict[str, Any]):
    """Both sides of a branch are traced, so neither may change an object that the other sees.

    Each gets copies, which are passed on by name. That would hide a write from a second variable
    that holds the same list or tensor, so such a write is refused.
    """

    def __init__(self, scope: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
        super().__init__({**scope, **arguments})
        self._arguments = list(arguments.values())  # the caller holds these too

    def changed_in(self, block: Sequence[ast.stmt]) -> set[str]:
        """The lists and tensors from before `block` that it may change in place."""
        if changes_attribute(block):
            raise Unfollowable("an attribute is written in a branch or a loop")
        names = filled(block) | augmented(block)
        return {x for x in names if is_list(self.get(x)) or isinstance(self.get(x), Tensor)}

    def stacked(self, name: str) -> StackedList:
        """A list as a `StackedList`, which takes its place under all its names."""
        if isinstance(items := self[name], list):
            stacked = StackedList.of(items)
            self.update({key: stacked for key, x in self.items() if x is items})
        result: StackedList = self[name]
        return result

    def sharing(self, names: Collection[str], live: Collection[str]) -> set[str]:
        """Those of `names` whose list can be reached in another way, and those other variables."""
        found = set()
        for name in (name for name in names if is_list(self.get(name))):
            items = self[name]
            others = {x for x in live if x != name and _holds(self.get(x), items)}
            if others or _holds(self._arguments, items) or getattr(items, "is_shared", False):
                found |= {name} | {x for x in others if self[x] is items}
        return found

    def protect(self, names: Collection[str]) -> None:
        """Refuse any further write to these lists."""
        for name in names:
            if is_list(self.get(name)):
                self.stacked(name).is_shared = True

    @contextmanager
    def isolated(self, values: Mapping[str, Any], live: Collection[str]) -> Iterator[None]:
        """Set variables to copies of `values`, and see that nothing else changes meanwhile."""
        shared = self.sharing([name for name in values if name in live], live)
        held = {name: self[name] for name in live if name in self}
        parts, originals, copies = _parts([*held.values(), self._arguments]), dict(self), {}
        writes = _writes(parts)
        for name, value in values.items():
            if is_list(value):
                self[name] = StackedList.of(value)
                self[name].is_shared = name in shared
            elif isinstance(value, Tensor):
                self[name] = copies[name] = value.clone()
            else:
                self[name] = value
        yield
        now = _parts([*held.values(), self._arguments])
        if len(now) != len(parts) or not all(map(is_, now, parts)) or _writes(now) != writes:
            raise Unfollowable(
                "a branch or a loop changes something in place, other than a list or a tensor "
                "by its own name"
            )
        for name in (name for name, copy in copies.items() if count_writes(copy)):
            others = _parts([*(x for key, x in held.items() if key != name), self._arguments])
            if any(_overlap(originals[name], other) for other in others):
                raise Unfollowable(
                    f"a branch or a loop changes {name} in place, and another variable shares "
                    f"its memory. Clone {name} first"
                )


def _parts(value: Any) -> list[Any]:
    """All that a value holds at any depth. Of a layer, that is its buffers."""
    if isinstance(value, nn.Module):
        return list(value.buffers())
    if isinstance(value, StackedList):
        return [value.contents]
    items = value.values() if isinstance(value, dict) else value
    if isinstance(value, dict | list | tuple):
        return [part for item in items for part in (item, *_parts(item))]
    return []


def _holds(value: Any, items: Any) -> bool:
    return any(part is items for part in _parts([value]))


def _writes(parts: Sequence[Any]) -> list[int]:
    return [count_writes(part) for part in parts if isinstance(part, Tensor)]


def _overlap(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, Tensor) and isinstance(other, Tensor)
    return are_tensors and one.untyped_storage() is other.untyped_storage()
