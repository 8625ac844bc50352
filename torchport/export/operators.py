"""Layers as single ONNX operators, where tracing them would give a slower or fixed-size graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic

from torchport.export.algorithms import ALGORITHMS
from torchport.export.complex_numbers import COMPLEX_FUNCTIONS
from torchport.export.computed_axes import COMPUTED_AXES
from torchport.export.control_flow import follow_control_flow
from torchport.export.empty_tensors import EMPTY_TENSORS
from torchport.export.errors import untraceable
from torchport.export.functions import FUNCTIONS
from torchport.export.packed_sequences import pack, pad, run_stock_layer
from torchport.export.recurrent_operators import STOCK_KERNELS, run_cell, run_stock_kernel
from torchport.export.sorting import SORTING
from torchport.export.symbolic_len import use_symbolic_len
from torchport.export.translated_ops import TRANSLATED_OPS
from torchport.nn import RNN
from torchport.nn.conv import Conv
from torchport.nn.padding import Margins, is_symmetric, per_axis
from torchport.nn.pooling import MaxPool, Pool
from torchport.nn.replacing import Replacements, Replacing
from torchport.nn.resizing import interpolate
from torchport_compat.torch_utils.state import preserve_state
from torchport_compat.torch_utils.torch_internals import pack_kernel, pad_kernel


@contextmanager
def onnx_operators(module: nn.Module, control_flow: bool = False) -> Iterator[None]:
    """Make the layers of `module` emit ONNX operators, which compute nothing outside a trace."""
    with preserve_state(module, weights=False):
        use_symbolic_len(module)
        if control_flow:
            follow_control_flow(module)
        for layer in module.modules():
            if isinstance(layer, Conv) and layer.padding == "same":
                vars(layer)["_convolve_same"] = partial(_convolve, layer)
            elif isinstance(layer, Pool):
                vars(layer)["_pool"] = partial(_pool, layer)
            elif isinstance(layer, RNN):
                vars(layer)["_run_cell"] = run_cell
            elif type(layer).forward in (nn.LSTM.forward, nn.modules.GRU.forward, nn.RNN.forward):
                vars(layer)["forward"] = partial(run_stock_layer, layer)
        vars(module)["forward"] = _with_replacements(module.forward)
        yield


def _with_replacements(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the torch functions that the stock exporter gets wrong at other sizes."""
    replacements: Replacements = {
        **{kernel: partial(run_stock_kernel, kernel) for kernel in STOCK_KERNELS},
        **FUNCTIONS,
        **ALGORITHMS,
        **COMPLEX_FUNCTIONS,
        **COMPUTED_AXES,
        **EMPTY_TENSORS,
        **SORTING,
        **TRANSLATED_OPS,
        interpolate: _resize,
        pack_kernel: pack,
        pad_kernel: pad,
    }

    def replaced(*tensors: Tensor) -> Any:
        try:
            with Replacing(replacements):
                return forward(*tensors)
        except RuntimeError as error:  # if torch saw it, it would print the graph so far
            raise untraceable(error) from error

    return replaced


def _convolve(
    layer: Conv, input: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins
) -> Tensor:
    window, stride = layer.kernel_size, layer.stride
    if layer.padding_mode != "zeros" or not _suits_auto_pad(layer, input, window, stride, margins):
        return type(layer)._convolve_same(layer, input, weight, bias, margins)
    inputs = [input, weight] if bias is None else [input, weight, bias]
    return _same("Conv", inputs, weight.shape[0], window, stride, group=layer.groups)


def _pool(
    layer: Pool, input: Tensor, window: tuple[int, ...], stride: tuple[int, ...], margins: Margins
) -> Tensor:
    if not _suits_auto_pad(layer, input, window, stride, margins):
        return type(layer)._pool(layer, input, window, stride, margins)
    operator = "MaxPool" if isinstance(layer, MaxPool) else "AveragePool"
    return _same(operator, [input], input.shape[1], window, stride)


def _suits_auto_pad(
    layer: nn.Module, input: Tensor, window: Sequence[int], stride: Sequence[int], margins: Margins
) -> bool:
    # ONNX Runtime refuses auto_pad with dilation, and pads by less than nothing if a stride is
    # longer than its window.
    return (
        not is_symmetric(margins)
        and input.dim() == len(window) + 2
        and max(per_axis(getattr(layer, "dilation", 1), len(window))) == 1
        and all(size >= step for size, step in zip(window, stride, strict=True))
    )


def _same(
    operator: str,
    inputs: Sequence[Tensor],
    channels: int,
    window: Sequence[int],
    stride: Sequence[int],
    **attributes: Any,
) -> Tensor:
    batch, _, *space = inputs[0].shape
    space = [(size + step - 1) // step for size, step in zip(space, stride, strict=True)]
    attributes |= {"auto_pad": "SAME_UPPER", "kernel_shape": [*window], "strides": [*stride]}
    shape = [batch, channels, *space]
    return symbolic(operator, inputs, attributes, dtype=inputs[0].dtype, shape=shape)


def _resize(
    input: Tensor, size: Sequence[int], align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    grid = "half_pixel" if half_pixel_centers else "asymmetric"
    attributes: dict[str, Any] = {
        "mode": "linear",
        "coordinate_transformation_mode": "align_corners" if align_corners else grid,
    }
    shape = [*input.shape[:2], *size]
    target: list[Any]
    pairs = list(zip(shape[2:], input.shape[2:], strict=True))
    if all(type(new) is type(old) is int and new % old == 0 for new, old in pairs):
        # ONNX Runtime has a faster kernel for whole factors, if they are constants.
        factors = [1, 1, *(new // old for new, old in pairs)]
        target = [torch.cat([torch.full((1,), n, dtype=torch.float32) for n in factors])]
    else:
        target = [None, torch.cat([torch.full((1,), n, dtype=torch.int64) for n in shape])]
    return symbolic("Resize", [input, None, *target], attributes, dtype=input.dtype, shape=shape)
