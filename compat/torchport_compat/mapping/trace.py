"""Running a module once on example inputs, and leaving it as it was."""

import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport_compat.errors import ConfigError
from torchport_compat.mapping.observer import Observer, Trace, tensors_in


def trace_module(module: nn.Module, example_inputs: Any) -> Trace:
    """Run `module(*example_inputs)` in evaluation mode, and say how it used its parameters.

    Its buffers, attributes and mode, and the random state, are put back.
    Lazy layers stay materialized.
    """
    weights = module_tensors(module)
    device = next((weight.device for weight in weights.values()), None)
    if device is not None and device.type == "xla":
        with _on_host(module):
            return trace_module(module, example_inputs)
    inputs = _as_tensors(_arguments(module, example_inputs), device)
    if any(map(nn.parameter.is_lazy, weights.values())):
        with restored(module, device, keep_random_state=False):  # initializing draws numbers
            _call(module, inputs)
    for _ in range(2):  # a second time if the first made layers
        weights = module_tensors(module)
        observer = Observer(weights, tensors_in(inputs))
        with restored(module, device), observer:
            _call(module, inputs)
        if module_tensors(module).keys() <= weights.keys():
            break
    return observer.trace


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and stored buffers, in declared order. A shared one has its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, layer in module.named_modules():
        for leaf, tensor in (*layer._parameters.items(), *layer._buffers.items()):
            if tensor is not None and leaf not in layer._non_persistent_buffers_set:
                found.setdefault(id(tensor), (f"{path}.{leaf}" if path else leaf, tensor))
    return dict(found.values())


@contextmanager
def _on_host(module: nn.Module) -> Iterator[None]:
    """Lend the module copies of its tensors on the CPU. XLA's have no layout to observe."""
    tables: list[dict[str, Any]] = [
        table for layer in module.modules() for table in (layer._parameters, layer._buffers)
    ]
    own = [dict(table) for table in tables]
    copies: dict[Tensor, Tensor] = {buffer: buffer.cpu() for buffer in module.buffers()}
    copies |= {p: nn.Parameter(p.detach().cpu(), p.requires_grad) for p in module.parameters()}
    try:
        for table in tables:
            table.update({name: copies[x] for name, x in table.items() if x is not None})
        yield
    finally:
        for table, before in zip(tables, own, strict=True):
            table.update(before)


def _arguments(module: nn.Module, given: Any) -> tuple[list[Any], dict[str, Any]]:
    """A dict is taken as keywords if `forward` has parameters of all its names."""
    if isinstance(given, tuple | list):
        return list(given), {}
    if isinstance(given, Mapping):
        takes = inspect.signature(_runnable(module).forward).parameters
        return ([], dict(given)) if given.keys() <= takes.keys() else ([dict(given)], {})
    return [given], {}


def _call(module: nn.Module, inputs: tuple[list[Any], dict[str, Any]]) -> None:
    try:
        _runnable(module)(*inputs[0], **inputs[1])
    except Exception as error:
        shapes = ", ".join(f"{x.dtype} {list(x.shape)}" for x in tensors_in(inputs))
        raise ConfigError(
            f"{type(module).__name__} failed on example_inputs ({shapes}): "
            f"{type(error).__name__}: {error}. Give a tuple of the arguments that its forward "
            "takes, with a batch axis."
        ) from error


def _runnable(module: nn.Module) -> nn.Module:
    """A LightningModule may have no `forward`, and hold the one network that does."""
    home = getattr(module.forward, "__module__", "") or ""
    networks = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_abstract = home == nn.Module.__module__ or home.endswith(".core.module")
    return networks[0] if is_abstract and len(networks) == 1 else module


def _as_tensors(value: Any, device: torch.device | None) -> Any:
    """Copy the arrays in `value`, since a forward may change its input in place."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        dtype = torch.get_default_dtype() if value.dtype == np.float64 else None
        return torch.tensor(np.ascontiguousarray(value), dtype=dtype, device=device)
    if isinstance(value, Tensor):
        # Whole numbers may be sequence lengths, which have to stay where they are.
        is_lengths = value.is_cpu and value.ndim == 1 and not value.is_floating_point()
        return value.detach().to(value.device if is_lengths else device, copy=True)
    if type(value) in (list, tuple):
        return type(value)(_as_tensors(item, device) for item in value)
    if type(value) is dict:
        return {key: _as_tensors(item, device) for key, item in value.items()}
    return value


@contextmanager
def restored(
    module: nn.Module, device: torch.device | None, *, keep_random_state: bool = True
) -> Iterator[None]:
    """Run a block in evaluation mode and without gradients, then undo what it did to `module`."""
    attributes = [(layer, dict(vars(layer))) for layer in module.modules()]
    sizes = _sizes(module)
    buffers = [(layer, dict(layer._buffers)) for layer, _ in attributes]
    # Parameters too: an embedding with max_norm, for one, changes its own as it runs.
    tensors = [x for x in (*module.parameters(), *module.buffers()) if not nn.parameter.is_lazy(x)]
    copies = [tensor.detach().clone() for tensor in tensors]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [device] if device is not None and device.type == "cuda" else []
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it hides a whole block in one operation
    for layer, _ in attributes:
        vars(layer)["training"] = False
    try:
        with (
            torch.random.fork_rng(devices, enabled=keep_random_state),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        was_built = _sizes(module) != sizes  # then its attributes say so, and have to stay
        for layer, before in attributes:
            if not was_built:
                vars(layer).clear()
            vars(layer).update({"training": before["training"]} if was_built else before)
        for layer, held in buffers:
            layer._buffers.update({k: x for k, x in held.items() if x is not None or not was_built})
        for tensor, values in zip(tensors, copies, strict=True):
            if not _same(tensor, values):
                tensor.data = values


def _sizes(module: nn.Module) -> list[int]:
    return [0 if nn.parameter.is_lazy(x) else x.numel() for x in module.parameters()]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.is_meta or a.layout != torch.strided or torch.equal(a, b)
