"""Matching the example inputs, in any of their forms, to the parameters of `forward`."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport.export.naming import Trail, map_leaves
from torchport_compat.errors import ConfigError

_TRAINING_FLAGS = ("training", "is_training")


def bind_examples(module: nn.Module, examples: Any) -> inspect.BoundArguments:
    """Bind a tuple of arguments, a dictionary of keywords, or the only argument.

    Arrays become tensors, and a `training` parameter that is left out becomes False.
    """
    signature = inspect.signature(module.forward)
    examples = _as_tensors(module, examples)
    flags = {name: False for name in _TRAINING_FLAGS if name in signature.parameters}
    failure = None
    for args, kwargs in _readings(examples):
        try:
            given = signature.bind_partial(*args, **kwargs).arguments
            return signature.bind(*args, **kwargs, **{f: False for f in flags if f not in given})
        except TypeError as error:
            failure = failure or error
    raise ConfigError(
        f"example_inputs does not fit {type(module).__name__}.forward"
        f"({', '.join(signature.parameters)}): {failure}. Give a tuple of its arguments."
    )


def positional_examples(module: nn.Module, examples: Any) -> tuple[Any, ...]:
    """The examples as a tuple of arguments, the form that loading a checkpoint needs."""
    if hasattr(module, "prediction_module"):  # a front end takes a dictionary as its features
        examples = _as_tensors(module, examples)
        return examples if isinstance(examples, tuple) else (examples,)
    bound = bind_examples(module, examples)
    bound.apply_defaults()
    return bound.args


def _as_tensors(module: nn.Module, examples: Any) -> Any:
    doubles = any(parameter.dtype == torch.float64 for parameter in module.parameters())

    def as_tensor(_: Trail, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = torch.from_numpy(leaf.copy())
            return leaf.float() if leaf.dtype == torch.float64 and not doubles else leaf
        return leaf.detach().cpu().contiguous() if isinstance(leaf, Tensor) else leaf

    return map_leaves(as_tensor, examples)


def _readings(examples: Any) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """What the examples may mean, as positional and keyword arguments, likeliest first."""
    if type(examples) is tuple:
        return [(examples, {})]
    if isinstance(examples, list):
        return [(tuple(examples), {}), ((examples,), {})]
    if isinstance(examples, Mapping):
        return [((), dict(examples)), ((examples,), {})]
    return [((examples,), {})]
