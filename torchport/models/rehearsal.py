"""A trial pass that makes lazy layers and finds bad input, and leaves no other trace."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from torchport.data.sharding import InputFn, each_batch_once, preserved_generators
from torchport.nn import RNN
from torchport.runtime.evaluation import evaluation_mode
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import preserve_rng


@contextmanager
def rehearsal(module: LightningModule, *, training: bool = False) -> Iterator[None]:
    """Run the layers in evaluation mode, then put back buffers, RNN states and random numbers.

    `training` is the flag of `module` itself, so that its own code takes the branch in question.
    """
    buffers = [(each, each.clone()) for each in module.buffers() if not nn.parameter.is_lazy(each)]
    states = [(layer, layer.states) for layer in stateful_layers(module)]
    with ExitStack() as stack:
        if not is_lazy(module):  # or the next model would draw the same first weights
            stack.enter_context(preserve_rng(module.device))
        stack.enter_context(evaluation_mode(module))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        module.training = training
        try:
            yield
        finally:
            for buffer, value in buffers:
                buffer.copy_(value)
            for layer, value_or_none in states:
                layer.states = value_or_none


def first_batch(input_fn: InputFn) -> Any:
    """The input's first batch, or None. A loader's own generators stay where they were."""
    with preserved_generators(input_fn):
        return next(each_batch_once(input_fn), None)


def beside_weights(batch: Any, module: nn.Module) -> Any:
    """The batch on the weights' device. During setup, `module.device` is where they will go."""
    weight = next(chain(module.parameters(), module.buffers()), None)
    return batch if weight is None else move_data_to_device(batch, weight.device)


def is_lazy(module: nn.Module) -> bool:
    """Whether some layer has yet to learn its shape."""
    return any(map(nn.parameter.is_lazy, chain(module.parameters(), module.buffers())))


def stateful_layers(module: nn.Module) -> list[RNN]:
    return [layer for layer in module.modules() if isinstance(layer, RNN) and layer.stateful]


def check_batch_sizes(module: nn.Module, sizes: set[int]) -> None:
    """Refuse data that would stop a stateful RNN part of the way through."""
    if len(sizes) > 1 and stateful_layers(module):
        raise ConfigError(
            f"A stateful RNN needs one batch size, but the data gives {sorted(sizes)}. Use one "
            "batch size throughout, and a number of examples that is a multiple of it."
        )
