"""Training convolutions in channels-last memory, where a CPU's kernels are much faster."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from torchport.runtime.progress import RunProgress
from torchport_compat.torch_utils.rng import get_rng_state, set_rng_state

T = TypeVar("T")

_CPU = torch.device("cpu")


def with_channels_last(
    compute: Callable[[Any], T], module: nn.Module, progress: RunProgress
) -> Callable[[Any], T]:
    """Wrap a forward pass so that the module's 2-D convolutions get channels-last inputs.

    Shapes and parameters stay as they are, but code that needs contiguous memory, such as `.view`,
    fails. Then the pass is undone and run as written, and so is the rest of the run.
    """
    convolutions = [m for m in module.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    if not convolutions:
        return compute
    owners = [layer for layer in module.modules() if layer._buffers]

    def attempt(batch: Any) -> T:
        if progress.needs_contiguous:
            return compute(batch)
        random = get_rng_state(_CPU)
        buffers = [(o, n, b.clone()) for o in owners for n, b in o.named_buffers(recurse=False)]
        try:
            with ExitStack() as hooks:
                for layer in convolutions:
                    hooks.enter_context(layer.register_forward_pre_hook(_channels_last))
                return compute(batch)
        except RuntimeError as error:
            if "contiguous" not in str(error):
                raise
        progress.needs_contiguous = True
        set_rng_state(random, _CPU)
        for owner, name, value in buffers:
            setattr(owner, name, value)
        return compute(batch)

    return attempt


def _channels_last(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if not (args and isinstance(args[0], Tensor) and args[0].ndim == 4):
        return None
    return (args[0].to(memory_format=torch.channels_last), *args[1:])
