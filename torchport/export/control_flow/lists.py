"""Lists of tensors whose length, or whose index, depends on the inputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torchport.export.control_flow import markers
from torchport.export.control_flow.markers import Spec, Unfollowable, as_tensor, is_same_size
from torchport.export.control_flow.ragged import RaggedItems, largest


class NotCollectable(Unfollowable):
    """A loop does more with a list than write one item in each iteration."""

    def __init__(self, items: "StackedList") -> None:
        super().__init__("a list is read in the loop that fills it")
        self.items = items


class StackedList:
    """A list that is held as one tensor, with zeros for the items that were never set.

    Attributes:
        contents: That tensor, or None before the first write.
        ragged: The same items, if one loop wrote them all and their sizes may differ.
        writes: Inside a loop that collects its items, the index and the item of the write.
        is_shared: Whether it stands for a list that another variable may hold too.
    """

    def __init__(
        self, length: Any, stacked: Tensor | None = None, ragged: RaggedItems | None = None
    ) -> None:
        self._length, self.contents, self.ragged = length, stacked, ragged
        self.writes: list[tuple[Any, Tensor]] | None = None
        self.is_shared = self._grows = False

    @classmethod
    def of(cls, items: "Sequence[Tensor | None] | StackedList") -> "StackedList":
        """A copy of a list of either kind."""
        if isinstance(items, StackedList):
            return cls(items.length, items.contents, items.ragged)
        written = [item for item in items if item is not None]
        if not written:
            return cls(len(items))
        rows = [torch.zeros_like(written[0]) if item is None else item for item in items]
        return cls(len(items), torch.stack(rows))

    @property
    def length(self) -> Any:
        if self.writes is not None:
            raise NotCollectable(self)
        return self._length

    @property
    def is_blank(self) -> bool:
        """Whether nothing has been written, so that the items' type and rank are unknown."""
        return self.contents is None

    def typed_like(self, other: "StackedList") -> "StackedList":
        """This list, or if it is blank, one that is ready for items like the other's."""
        if self.contents is not None or other.contents is None:
            return self
        # A size that was computed in a branch or a loop is not known outside it.
        sizes = [0 if has_free_unbacked_symbols(n) else n for n in other.contents.shape[1:]]
        zeros = torch.zeros([self.length, *sizes], dtype=other.contents.dtype)
        return StackedList(self.length, zeros)

    def stack(self, dim: int = 0) -> Tensor:
        if self.writes is not None:
            raise NotCollectable(self)
        if self.contents is None:
            raise Unfollowable("a list is read before anything is written to it")
        return self.contents.movedim(0, dim)

    def concatenate(self, dim: int = 0) -> Tensor:
        if self.ragged and self.writes is None and dim % len(self.ragged.sizes) == 0:
            return self.ragged.concatenate()
        return self.stack(dim - (dim < 0)).flatten(dim - (dim < 0), dim + (dim >= 0))

    def __bool__(self) -> bool:
        return bool(self.length > 0)

    def __getitem__(self, index: Any) -> Tensor | None:
        if self.is_blank and self.writes is None:
            return None
        if isinstance(index, slice):
            raise Unfollowable("a list of a varying length is sliced")
        if self.ragged and self.writes is None:
            return self.ragged.item(as_tensor(index).reshape(1))
        return self.stack().index_select(0, as_tensor(index).reshape(1)).squeeze(0)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.stack().unbind())

    def __setitem__(self, index: Any, item: Tensor) -> None:
        if self.writes:
            raise NotCollectable(self)
        if self.writes is not None:
            self.writes.append((index, item))
        else:
            self.write_all(None if index is None else as_tensor(index).reshape(1), item[None])

    def append(self, item: Tensor) -> None:
        self[None] = item

    def put(self, index: Any, item: Tensor) -> None:
        """Set an item of a list that grows as needed."""
        self._grows = True
        self[None if self.writes is None and is_same_size(index, self._length) else index] = item

    def scattered(self, indices: Tensor, items: Tensor) -> "StackedList":
        """A copy with these items at these indices. It grows as needed."""
        result = StackedList.of(self)
        result._grows = True
        result.write_all(indices, items)
        return result

    def resized(self, length: Any) -> "StackedList":
        """A copy that is cut or lengthened."""
        if self.is_blank and self.writes is None:
            return StackedList(length)
        rows = self.stack()
        rows = torch.cat([rows, rows.new_zeros([length, *rows.shape[1:]])])
        return StackedList(length, rows.index_select(0, torch.arange(length)))

    def write_all(self, indices: Tensor | None, items: Tensor, in_order: bool = False) -> None:
        """Set the items at `indices`, or append them. `in_order` says that those count from 0."""
        if self.is_shared:
            raise Unfollowable("a list that two variables hold is written in a branch or a loop")
        is_empty = is_same_size(self._length, 0)
        if (indices is None and is_empty) or (
            in_order and (is_same_size(items.shape[0], self._length) or (is_empty and self._grows))
        ):
            self.contents = items
        elif indices is None:
            self.contents = torch.cat([self._ready_for(items), items])
        else:
            rows, indices = self._ready_for(items), indices.long()
            if self._grows:
                lacking = torch.cat([indices + 1 - self._length, indices.new_zeros(1)]).amax(0)
                count = markers.as_size(lacking)
                rows = torch.cat([rows, items.new_zeros([count, *items.shape[1:]])])
            # torch's own index_put would broadcast an item of another shape.
            inputs, spec = [rows, indices[:, None], items], Spec(rows.dtype, rows.shape)
            (self.contents,) = markers.operator("ScatterND", inputs, [spec])
        self._length, self.ragged = self.contents.shape[0], None

    def write_ragged(self, indices: Tensor | None, items: RaggedItems, in_order: bool) -> None:
        """`write_all` for items whose sizes may differ. Only a blank list can keep them so."""
        if not self.is_blank:
            self.write_all(indices, items.stack(), in_order)
            return
        rows, shapes = copy(self), copy(self)
        rows.write_all(indices, items.rows, in_order)
        shapes.write_all(indices, items.shapes + 1, in_order)  # so that 0 marks an unset item
        found = torch.where(shapes.stack() > 0, shapes.stack() - 1, largest(items.shapes))
        self.ragged = RaggedItems(rows.stack(), found, items.sizes)
        self._length, self.contents = rows.length, self.ragged.stack()

    def _ready_for(self, items: Tensor) -> Tensor:
        """The stack so far, with the sizes of `items` if it has none of its own yet."""
        old, shape = self.contents, [self._length, *items.shape[1:]]
        if old is None:
            return items.new_zeros(shape)
        if old.dtype != items.dtype or old.dim() != items.dim():
            raise Unfollowable("the items of a list differ in type or rank")
        if all(map(is_same_size, old.shape, shape)):
            return old
        is_unsized = as_tensor(old.numel()) == 0
        (rows,) = markers.branch(is_unsized, lambda: [items.new_zeros(shape)], lambda: [old])
        return markers.operator("Identity", [rows], [Spec(old.dtype, shape)])[0]


@contextmanager
def collecting(lists: Iterable[StackedList]) -> Iterator[list[tuple[StackedList, Any, Tensor]]]:
    """Hold back the write to each list. Afterwards the result has their indices and items."""
    writes: list[tuple[StackedList, Any, Tensor]] = []
    distinct = dict.fromkeys(lists)
    for items in distinct:
        items.writes = []
    try:
        yield writes
    finally:
        for items in distinct:
            writes += [(items, *write) for write in items.writes or ()]
            items.writes = None


def is_list(value: Any) -> bool:
    """Whether this is a list of tensors, of either kind."""
    if isinstance(value, list):
        return all(item is None or isinstance(item, Tensor) for item in value)
    return isinstance(value, StackedList)
