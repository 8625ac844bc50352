"""Features whose examples differ in size.

Until the model sees them they are NumPy arrays of objects, so that they are counted, sliced and
sharded by example like any other feature.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.data.batches import to_tensors


def stack_rows(rows: Any) -> Any:
    """One array of the rows, or an array of objects if they have one rank but several shapes."""
    rows = [row if isinstance(row, Tensor) else np.asarray(row) for row in rows]
    shapes = {tuple(row.shape) for row in rows}
    if len(shapes) == 1 or len(set(map(len, shapes))) != 1:
        return torch.stack(rows) if rows and isinstance(rows[0], Tensor) else np.array(rows)
    # An empty list says nothing of its type, and NumPy would take it for floats.
    dtype = next((row.dtype for row in rows if 0 not in row.shape), rows[0].dtype)
    typed = (
        np.zeros(r.shape, dtype) if isinstance(r, np.ndarray) and not r.size else r for r in rows
    )
    return np.fromiter(typed, object, len(rows))


def is_ragged(values: Any) -> bool:
    """Whether `values` is a list or an array of objects, with an array for each example."""
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    if not (is_objects or isinstance(values, list)) or not len(values):
        return False
    return isinstance(values[0], Tensor | np.ndarray)


def row_tensors(values: Any, device: torch.device, dtype: torch.dtype | None) -> list[Any]:
    """A ragged feature as the model gets it. The rows are copies, so it may work in place."""
    rows = to_tensors(list(values))
    return [row.to(device, dtype, copy=True) if isinstance(row, Tensor) else row for row in rows]
