"""Lists of tensors whose length, or whose index, depends on the inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchport.export.control_flow.markers import Unfollowable, as_tensor, is_same_size


class StackedList:
    """A list that is held as one tensor, with zeros for the items that were never set.

    Attributes:
        writes: Inside a loop that writes to it, the index and the item of each write.
    """

    def __init__(self, length: Any, stacked: Tensor | None = None) -> None:
        self.length, self._stacked = length, stacked
        self.writes: list[tuple[Any, Tensor]] | None = None
        self._grows = False

    @classmethod
    def of(cls, items: Sequence[Tensor | None]) -> "StackedList":
        result = cls(len(items))
        for index, item in enumerate(items):
            if item is not None:
                result[index] = item
        return result

    def stack(self, dim: int = 0) -> Tensor:
        if self.writes is not None or self._stacked is None:
            raise Unfollowable("a list is read in the loop that fills it")
        return self._stacked.movedim(0, dim)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int):
            return self.stack()[index]
        return self.stack().index_select(0, as_tensor(index).reshape(1)).squeeze(0)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.stack().unbind())

    def __setitem__(self, index: Any, item: Tensor) -> None:
        if self.writes is not None:
            self.writes.append((index, item))
        else:
            self.write_all(None if index is None else as_tensor(index).reshape(1), item[None])

    def append(self, item: Tensor) -> None:
        self[None] = item

    def put(self, index: Any, item: Tensor) -> None:
        """Set an item of a list that grows to hold one for each turn."""
        self._grows = True
        self[index] = item

    def write_all(self, indices: Tensor | None, items: Tensor, in_order: bool = False) -> None:
        """Set the items at `indices`, or append them. `in_order` says that those count from 0."""
        old, count = self._stacked, items.shape[0]
        if old is None and self._grows:
            self.length = (
                count if is_same_size(self.length, 0) else torch.sym_max(self.length, count)
            )
        if indices is None:
            self._stacked = items if old is None else torch.cat([old, items])
        elif in_order and is_same_size(count, self.length):
            self._stacked = items
        else:
            old = items.new_zeros([self.length, *items.shape[1:]]) if old is None else old
            self._stacked = old.index_put((indices.long(),), items)
        self.length = self._stacked.shape[0]
