"""The items that a loop collects, where their sizes may change from one iteration to the next."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchport.export.control_flow.markers import as_size, as_tensor


class RaggedItems(NamedTuple):
    """Tensors of one rank and dtype.

    Attributes:
        rows: Each item, flattened and padded at the end.
        shapes: Each item's shape.
        sizes: What the trace knows of those shapes. A size that may differ is None.
    """

    rows: Tensor
    shapes: Tensor
    sizes: Sequence[Any]

    @classmethod
    def split(cls, joined: Tensor, shapes: Tensor, sizes: Sequence[Any]) -> "RaggedItems":
        """From the flattened items, laid end to end."""
        counts = _counts(shapes)
        places = (counts.cumsum(0) - counts)[:, None] + torch.arange(as_size(largest(counts)))
        padded = torch.cat([joined, joined.new_zeros(1)])
        return cls(padded[places.minimum(as_tensor(joined.shape[0]))], shapes, sizes)

    def item(self, index: Tensor) -> Tensor:
        row, shape = (x.index_select(0, index).squeeze(0) for x in (self.rows, self.shapes))
        values = row.index_select(0, torch.arange(as_size(shape.prod())))
        return values.reshape(self._sized(shape))

    def concatenate(self) -> Tensor:
        """Along the first axis."""
        is_value = torch.arange(self.rows.shape[1]) < _counts(self.shapes)[:, None]
        length = as_size(torch.cat([self.shapes[:, 0], self.shapes.new_zeros(1)]).sum())
        return self.rows[is_value].reshape(length, *self._sized(largest(self.shapes))[1:])

    def stack(self) -> Tensor:
        """ONNX cannot raise an error, so unequal items fail by an index that is out of range."""
        count, shape = self.rows.shape[0], largest(self.shapes)
        differs = (_counts(self.shapes) != shape.prod()).long()
        rows = self.rows.index_select(0, torch.arange(count) + count * differs)
        return rows.reshape(count, *self._sized(shape))

    def _sized(self, shape: Tensor) -> list[Any]:
        return [as_size(shape[k]) if size is None else size for k, size in enumerate(self.sizes)]


def largest(sizes: Tensor) -> Tensor:
    """Along the first axis, or zeros if that is empty."""
    return torch.cat([sizes, sizes.new_zeros(1, *sizes.shape[1:])]).amax(0)


def _counts(shapes: Tensor) -> Tensor:
    return reduce(torch.mul, shapes.unbind(1))
