"""Using a live module for an export, and handing it back as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchport.export.errors import ExportError


@contextmanager
def restored(module: nn.Module) -> Iterator[None]:
    """Undo every assignment to an attribute, parameter or buffer of any layer of `module`."""
    saved = [(layer, dict(vars(layer))) for layer in module.modules()]
    try:
        for layer, attributes in saved:
            # New containers, so that what is put into them is dropped as well.
            vars(layer).update(
                (name, value.copy())
                for name, value in attributes.items()
                if type(value) in (dict, list, set)
            )
        yield
    finally:
        for layer, attributes in saved:
            vars(layer).clear()
            vars(layer).update(attributes)


@contextmanager
def borrowed(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode on the CPU, and afterwards undo all that happened to it.

    A deep copy would double the memory, fail on anything that cannot be pickled, and miss the
    layers that closures refer to.
    """
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in module.modules()):
        raise ExportError("TorchScript cannot be exported. Give the module it was made from.")
    stand_ins: dict[int, Any] = {}

    def stand_in(name: str, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        if nn.parameter.is_lazy(tensor):
            raise ExportError(
                f"The lazy parameter {name!r} has no values yet. Train or load the module first."
            )
        if id(tensor) not in stand_ins:
            values = tensor.detach().cpu()
            is_weight = isinstance(tensor, nn.Parameter)
            stand_ins[id(tensor)] = nn.Parameter(values, False) if is_weight else values.clone()
        return stand_ins[id(tensor)]

    with (
        restored(module),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        _plain_attention(),
    ):
        for path, layer in module.named_modules():
            for table in (layer._parameters, layer._buffers):
                table.update(
                    {name: stand_in(f"{path}.{name}".lstrip("."), t) for name, t in table.items()}
                )
        module.eval()
        yield


@contextmanager
def _plain_attention() -> Iterator[None]:
    # The fast path cannot be traced, and gives other values at padded positions.
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
