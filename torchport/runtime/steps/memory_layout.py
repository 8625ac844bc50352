"""Training convolutions in channels-last memory, where a CPU's kernels are much faster.

Code can tell the layout: `view` fails on it, `flatten` copies where it would have aliased, and
dropout draws in the order of memory. So a channels-last tensor is marked, and only operations
that are blind to the layout may see it. Any other finds it contiguous, as it would have been.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchport.nn.conv_kernels import needs_contiguous
from torchport.nn.padding import per_axis
from torchport_compat.torch_utils import torch_internals
from torchport_compat.torch_utils.trees import tensors

T = TypeVar("T")

_ELEMENTWISE = """add add_ sub sub_ mul mul_ div div_ relu relu_ relu6 leaky_relu elu selu gelu silu
prelu hardswish hardsigmoid hardtanh softplus sigmoid tanh"""
_SPATIAL = """conv2d conv_transpose2d batch_norm group_norm max_pool2d avg_pool2d
adaptive_avg_pool2d pad cat"""
# None of these returns a view, or draws random numbers.
_BLIND = {
    getattr(owner, name)
    for name in f"{_ELEMENTWISE} {_SPATIAL}".split()
    for owner in (torch, F, Tensor)
    if hasattr(owner, name)
}
_PARAMETERS = {
    F.conv2d: ("input", "weight", "bias", "stride", "padding", "dilation", "groups"),
    F.conv_transpose2d: ("input", "weight", "bias", "stride", "padding", "_", "groups", "dilation"),
}
_METHODS = "size dim numel __len__ is_floating_point new_zeros new_ones new_full"
_PROPERTIES = "shape ndim dtype layout device is_cpu is_cuda requires_grad"
# These read neither the values nor the strides.
_QUERIES = {getattr(Tensor, name) for name in _METHODS.split()} | {
    getattr(Tensor, name).__get__ for name in _PROPERTIES.split()
}


class _ChannelsLast(Tensor):
    """Marks a tensor that would have been contiguous, and that nothing else aliases."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch_internals.without_torch_function():
            if function in _QUERIES:
                return function(*args, **kwargs)
            operands = list(tensors((args, kwargs)))
            plain = [x for x in operands if type(x) is not cls]
            # Autograd is off inside a custom Function, whose backward may need contiguous memory.
            is_blind = function in _BLIND and not _is_unsafe_convolution(function, args, kwargs)
            if is_blind and torch.is_grad_enabled() and all(map(_is_ordinary, plain)):
                result = function(*args, **kwargs)
                if type(result) is Tensor and not any(result is x for x in plain):
                    _mark(result)
                return result
            for operand in operands:
                if type(operand) is cls:
                    operand.__class__ = Tensor  # type: ignore[assignment]
                    operand.data = operand.detach().clone(memory_format=torch.contiguous_format)
        return function(*args, **kwargs)


def with_channels_last(compute: Callable[[Any], T], module: nn.Module) -> Callable[[Any], T]:
    """Wrap a forward pass so that the module's 2-D convolutions get channels-last inputs."""
    convolutions = [
        layer
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)
        and type(layer).forward.__module__.startswith(("torch.", "torchport."))
    ]
    if not convolutions or torch_internals.has_script_code():  # which would bypass the mark
        return compute

    def converted(batch: Any) -> T:
        with ExitStack() as hooks:
            for layer in convolutions:
                hooks.enter_context(layer.register_forward_pre_hook(_convert_input))
            return compute(batch)

    return converted


def _convert_input(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if torch.compiler.is_compiling():
        return None
    if not (args and type(x := args[0]) is Tensor and x.ndim == 4 and _is_ordinary(x)):
        return None
    if x.stride(1) == 1 < x.size(3):  # one channel, which the caller has put last already
        return None
    converted = x.to(memory_format=torch.channels_last, copy=True)
    if converted.requires_grad:
        converted.register_hook(Tensor.contiguous)
    _mark(converted)
    return (converted, *args[1:])


def _is_unsafe_convolution(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if function not in _PARAMETERS:
        return False
    given = dict(zip(_PARAMETERS[function], args, strict=False), **kwargs)
    stride, dilation = (per_axis(given.get(name, 1), 2) for name in ("stride", "dilation"))
    return needs_contiguous(given["weight"], stride, dilation, given.get("groups", 1))


def _is_ordinary(x: Tensor) -> bool:
    """Whether `x` is neither a subclass nor in a layout that the user chose."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_plain and x.is_contiguous() and (x.ndim != 4 or x.stride(3) == 1 or x.size(3) == 1)


def _mark(x: Tensor) -> None:
    if x.ndim == 4:
        x.__class__ = _ChannelsLast
