"""Running a module once on example inputs, and leaving it as it was."""

import inspect
from typing import Any

from torch import Tensor, nn

from torchport_compat.errors import ConfigError
from torchport_compat.mapping.observer import Observer, Trace
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.binding import as_tensors, bind_inputs
from torchport_compat.torch_utils.state import device_of, dry_run, on_cpu, own_tensors
from torchport_compat.torch_utils.torch_internals import is_persistent


def trace_module(module: nn.Module, example_inputs: Any, *, weights: bool = True) -> Trace:
    """Run `module` on the examples in evaluation mode, and say how it used its parameters.

    It is left as it was, except that lazy layers stay materialized. `weights=False` saves
    copying the parameters, where they are about to be overwritten.
    """
    if device_of(module).type == "xla":  # its tensors have no layout to observe
        with on_cpu(module):
            return trace_module(module, example_inputs)
    network = runnable(module)
    inputs = bind_inputs(network, as_tensors(example_inputs, module, device_of(module)))
    if any(map(nn.parameter.is_lazy, module_tensors(module).values())):
        with dry_run(module, weights=weights):
            _call(network, inputs)
    for _ in range(2):  # a second time if the first made layers
        tensors = module_tensors(module)
        observer = Observer(tensors, trees.tensors(inputs.arguments))
        with dry_run(module, weights=weights), observer:
            _call(network, inputs)
        if module_tensors(module).keys() <= tensors.keys():
            break
    return observer.trace


def module_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and stored buffers, in declared order. A shared one has its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, layer in module.named_modules():
        for leaf, tensor in own_tensors(layer).items():
            if is_persistent(layer, leaf):
                found.setdefault(id(tensor), (f"{path}.{leaf}" if path else leaf, tensor))
    return dict(found.values())


def _call(module: nn.Module, inputs: inspect.BoundArguments) -> None:
    try:
        module(*inputs.args, **inputs.kwargs)
    except Exception as error:
        shapes = ", ".join(f"{x.dtype} {list(x.shape)}" for x in trees.tensors(inputs.arguments))
        raise ConfigError(
            f"{type(module).__name__} failed on example_inputs ({shapes}): "
            f"{type(error).__name__}: {error}. Give a tuple of the arguments that its forward "
            "takes, with a batch axis."
        ) from error


def runnable(module: nn.Module) -> nn.Module:
    """A LightningModule may have no `forward`, and hold the one network that does."""
    home = getattr(module.forward, "__module__", "") or ""
    networks = [child for child in module.children() if next(child.parameters(), None) is not None]
    is_abstract = home == nn.Module.__module__ or home.endswith(".core.module")
    return networks[0] if is_abstract and len(networks) == 1 else module
