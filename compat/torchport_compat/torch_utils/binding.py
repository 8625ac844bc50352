"""Matching example inputs, in any of their forms, to the parameters of `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import map_arrays

TRAINING_FLAGS = ("training", "is_training")


def bind_inputs(
    module: nn.Module, inputs: Any, *, training: bool = False
) -> inspect.BoundArguments:
    """Bind `inputs` to `module.forward`, for `module(*bound.args, **bound.kwargs)`.

    A tuple holds the arguments. A list does too, and a dictionary holds keywords, if they fit.
    Anything else is the only argument. A `training` or `is_training` that is left out is filled in.

    Example:
        >>> class Sum(nn.Module):
        ...     def forward(self, xs, training):
        ...         return sum(xs)
        >>> bind_inputs(Sum(), [1, 2, 3]).arguments
        {'xs': [1, 2, 3], 'training': False}
    """
    signature = forward_signature(module)
    flags = [name for name in TRAINING_FLAGS if name in signature.parameters]
    failure = None
    for args, kwargs in _readings(inputs):
        try:
            given = signature.bind_partial(*args, **kwargs).arguments
            if args is not inputs and any(_is_data(given.get(flag)) for flag in flags):
                raise TypeError("a tensor would be taken for the training flag")
            missing = {flag: training for flag in flags if flag not in given}
            return signature.bind(*args, **kwargs, **missing)
        except TypeError as error:
            failure = failure or error
    raise ConfigError(
        f"example_inputs does not fit {type(module).__name__}.forward"
        f"({', '.join(signature.parameters)}): {failure}. Give a tuple of its arguments."
    )


def forward_signature(module: nn.Module) -> inspect.Signature:
    """The signature of `forward`. A traced module has none, and is offered anything."""
    try:
        return inspect.signature(module.forward)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)


def as_tensors(inputs: Any, module: nn.Module, device: torch.device | str) -> Any:
    """Copy the numeric arrays in `inputs` to `device`, since `forward` may change them in place.

    NumPy's doubles take torch's default dtype, unless `module` has double weights.
    """
    has_doubles = any(parameter.dtype == torch.float64 for parameter in module.parameters())

    def convert(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biufc":
                return array
            array = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
            narrows = array.dtype == torch.float64 and not has_doubles
            return array.to(device, torch.get_default_dtype() if narrows else array.dtype)
        # Whole numbers may be sequence lengths, which have to stay on the CPU.
        is_lengths = array.is_cpu and array.ndim == 1 and not array.is_floating_point()
        copy = array.detach().to("cpu" if is_lengths else device, copy=True)
        return copy.contiguous() if copy.layout == torch.strided else copy

    return map_arrays(convert, inputs)


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _readings(inputs: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """What the inputs may mean, as positional and keyword arguments, likeliest first."""
    if type(inputs) is tuple:
        return [(inputs, {})]
    whole: tuple[tuple[Any, ...], dict[str, Any]] = ((inputs,), {})
    if isinstance(inputs, list):
        return [(tuple(inputs), {}), whole]
    if isinstance(inputs, tuple):  # a named one, such as a PackedSequence
        return [whole, (tuple(inputs), {})]
    if isinstance(inputs, Mapping):
        return [((), dict(inputs)), whole]
    return [whole]
