"""Functions on which ONNX Runtime differs from torch when a tensor has no elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchport.export.control_flow.markers import as_tensor
from torchport.nn.replacing import Replacements


def _mean(input: Tensor, *args: Any, **options: Any) -> Any:
    """The mean of no terms is NaN, where ReduceMean gives 0."""
    mean = input.mean(*args, **options)
    dim = args[0] if args else options.get("dim", options.get("axis"))
    axes = dim if isinstance(dim, Sequence) else [] if dim is None else [dim]
    count = math.prod(input.shape[axis] for axis in axes) if axes and input.dim() else input.numel()
    if (isinstance(count, int) and count) or not mean.is_floating_point():
        return mean
    return mean + torch.where(as_tensor(count) == 0, math.nan, 0.0).to(mean.dtype)


EMPTY_TENSORS: Replacements = {torch.mean: _mean, Tensor.mean: _mean}
