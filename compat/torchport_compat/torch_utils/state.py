"""Running a module, and leaving it as it was."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchport_compat.torch_utils.rng import get_rng_state, set_rng_state


@contextmanager
def preserve_state(module: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """Undo what the block does to `module`'s layers and to the global random generators.

    That covers parameters, gradients, buffers, modes and plain attributes, with the contents of
    those that are tensors, lists, sets or dictionaries.

    Weights that the block creates, as lazy layers do, stay. So do the attributes of the layers
    that hold them, and the draws that initialized them, or the next model would get the same ones.

    Args:
        module: The module that the block runs.
        weights: False saves copying the parameters and their gradients, for a block that cannot
            change them in place. An embedding with `max_norm` does, on a forward pass.

    Example:
        >>> norm = nn.BatchNorm1d(1)
        >>> with preserve_state(norm):
        ...     _ = norm(torch.randn(8, 1))
        >>> norm.running_mean
        tensor([0.])
    """
    device = device_of(module)
    rng_state = get_rng_state(device)
    layers = [_LayerState(layer) for layer in module.modules()]
    parameters = [(p, p.grad, p.requires_grad) for p in module.parameters() if _is_built(p)]
    tensors = [tensor for layer in layers for tensor in layer.tensors]
    if weights:
        tensors += [x for p, grad, _ in parameters for x in (p, grad) if x is not None]
    values = {tensor: tensor.detach().clone() for tensor in tensors}
    try:
        yield
    finally:
        grown = {state.layer for state in layers if state.has_grown()}
        for state in layers:
            state.restore(keep_attributes=bool(grown and grown.intersection(state.layer.modules())))
        for tensor, value in values.items():
            _restore_value(tensor, value)
        for parameter, grad, requires_grad in parameters:
            parameter.grad = grad
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
        if not grown:
            set_rng_state(rng_state, device)


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """No gradients and `eval()`; afterwards each layer has the mode that it had."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode


@contextmanager
def dry_run(module: nn.Module, *, weights: bool = True) -> Iterator[None]:
    """`preserve_state` around `evaluation_mode`. What the block creates can still be trained."""
    with (
        torch.inference_mode(False),
        preserve_state(module, weights=weights),
        evaluation_mode(module),
        _plain_attention(),
    ):
        yield


@contextmanager
def on_cpu(module: nn.Module, *, shared: Iterable[Tensor] = ()) -> Iterator[None]:
    """`preserve_state`, with detached copies on the CPU in place of the module's tensors.

    A deep copy of the module would fail on anything that cannot be pickled, and miss the layers
    that closures refer to. Parameters in `shared` that are on the CPU keep their own memory.
    """
    uncopied = set(shared)
    with torch.inference_mode(False), preserve_state(module, weights=False):
        copies = {x: x.detach().to("cpu", copy=True) for x in module.buffers()}
        for parameter in module.parameters():
            values = parameter.detach().to("cpu", copy=parameter not in uncopied)
            copies[parameter] = nn.Parameter(values, requires_grad=False)
        for layer in module.modules():
            for name, tensor in own_tensors(layer).items():
                setattr(layer, name, copies[tensor])
        yield


def own_tensors(layer: nn.Module) -> dict[str, Tensor]:
    """A layer's parameters and buffers under all their names, without its children's."""
    tables = (layer.named_parameters, layer.named_buffers)
    return {n: x for table in tables for n, x in table(recurse=False, remove_duplicate=False)}


def has_lazy_layers(module: nn.Module) -> bool:
    """Whether some layer has yet to learn its shape."""
    return any(map(is_lazy, chain(module.parameters(), module.buffers())))


def device_of(module: nn.Module) -> torch.device:
    """Where the module's first tensor is, or the CPU if it has none."""
    first = next(chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


class _LayerState:
    """What one layer holds, apart from its children and the values of its tensors."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self._training = layer.training
        self._attributes = dict(vars(layer))
        held = self._attributes.values()
        # torch's own tables of parameters, buffers and children are among these.
        self._contents = [(x, x.copy()) for x in held if type(x) in (dict, list, set)]
        self._members = self._built_members()
        self._named = {name: x for name, x in own_tensors(layer).items() if _is_built(x)}
        buffers = [x for x in layer.buffers(recurse=False) if _is_built(x)]
        self.tensors = [*buffers, *(x for x in held if type(x) is Tensor)]

    def has_grown(self) -> bool:
        return self._built_members() > self._members

    def restore(self, *, keep_attributes: bool) -> None:
        attributes = vars(self.layer)
        if keep_attributes:
            for name, tensor in self._named.items():
                setattr(self.layer, name, tensor)
            if self._attributes.get("stateful"):  # an RNN's state is no part of building it
                attributes["states"] = self._attributes.get("states")
        else:
            for name in attributes.keys() - self._attributes.keys():
                del attributes[name]
            attributes.update(self._attributes)
            for container, contents in self._contents:
                _refill(container, contents)
        self.layer.training = self._training

    def _built_members(self) -> int:
        """A buffer that first appears in the block is a cache, unless it was declared lazy."""
        layer = self.layer
        built = sum(map(_is_built, layer.parameters(recurse=False)))
        unbuilt = sum(map(is_lazy, layer.buffers(recurse=False)))
        return built - unbuilt + len(list(layer.children()))


def _is_built(tensor: Tensor) -> bool:
    return not is_lazy(tensor) and tensor.numel() > 0


def _refill(container: Any, contents: Any) -> None:
    def identities(items: Any) -> list[int]:
        return list(map(id, chain(items, items.values()) if isinstance(items, dict) else items))

    if identities(container) != identities(contents):  # another thread may be reading it
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)


def _restore_value(tensor: Tensor, value: Tensor) -> None:
    """Write through `.data`, so that a graph which saved the tensor can still be used."""
    if tensor.is_meta or tensor.layout != torch.strided:
        return
    if (tensor.shape, tensor.dtype, tensor.device) != (value.shape, value.dtype, value.device):
        tensor.data = value
    elif tensor.device.type == "xla" or not torch.equal(tensor, value):  # comparing waits for XLA
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.data.copy_(value)


@contextmanager
def _plain_attention() -> Iterator[None]:
    # The fast path hides a whole block in one operation, and gives other values at padding.
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)
