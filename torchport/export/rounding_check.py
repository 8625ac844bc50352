"""Comparing a quantized file with its module, though the two may round a value differently.

A value that lies half way between two codes may go either way, and a deep network multiplies the
difference. A looser tolerance would hide real faults. So the module takes ONNX Runtime's codes at
each quantizer, if they are within one step of its own values. The outputs must then agree as
closely as those of any other model.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from torchport.export.quantizers import activation_grid, activation_quantizers
from torchport.quantization.rounding import Grid

GridKey = tuple[float, int]  # a scale and a zero


def expose_codes(source: Path, target: Path) -> list[GridKey]:
    """Copy a model with each quantizer's codes as a further output, and return their grids."""
    model, keys = ir.load(source, format="protobuf"), []
    for node in model.graph:
        if node.op_type == "QuantizeLinear":
            scale, zero = (value.const_value for value in node.inputs[1:] if value is not None)
            assert scale is not None
            assert zero is not None
            keys.append((scale.numpy().item(), zero.numpy().item()))
            node.outputs[0].dtype = zero.dtype
            model.graph.outputs.append(node.outputs[0])
    ir.save(model, target, format="protobuf")
    return keys


@contextmanager
def taking_codes(
    module: nn.Module, keys: Sequence[GridKey], codes: Sequence[Any]
) -> Iterator[None]:
    """Have `module`'s quantizers give the runtime's `codes`, where those are within a step."""
    # The graph shares one node among equal quantizers, so they are found by grid and not by name.
    by_grid = defaultdict(list)
    for key, array in zip(keys, codes, strict=True):
        by_grid[key].append(torch.from_numpy(array))
    with ExitStack() as hooks:
        for quantizer in activation_quantizers(module):
            grid = activation_grid(quantizer)
            hook = partial(_take, grid, by_grid[grid.scale.item(), int(grid.zero)])
            hooks.enter_context(quantizer.register_forward_hook(hook))
        yield


def _take(
    grid: Grid, found: list[Tensor], _: nn.Module, args: tuple[Tensor], own: Tensor
) -> Tensor:
    exact = (args[0] / grid.scale + grid.zero).clamp(grid.least, grid.most)
    for candidate in found:
        codes = candidate.float().clamp(grid.least, grid.most)
        if codes.shape == exact.shape and ((codes - exact).abs() < 1).all():
            return grid.decode(codes).to(own.dtype)
    return own
