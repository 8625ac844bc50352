"""Sorting, as ONNX's TopK. That is always stable, though the stock exporter refuses to be asked."""

from typing import Any

import torch
from torch import Tensor

from torchport.export.control_flow.markers import is_same_size
from torchport.nn.replacing import Replacements


def _sort(input: Tensor, *args: Any, stable: bool | None = None, **options: Any) -> Any:
    if is_same_size(input.numel(), 0):  # TopK needs at least one
        return torch.return_types.sort((input, torch.zeros(input.shape, dtype=torch.int64)))
    return input.sort(*args, **options)


def _argsort(input: Tensor, *args: Any, **options: Any) -> Any:
    return _sort(input, *args, **options).indices


SORTING: Replacements = {
    torch.sort: _sort,
    Tensor.sort: _sort,
    torch.argsort: _argsort,
    Tensor.argsort: _argsort,
}
