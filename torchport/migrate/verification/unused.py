"""The parameters of which a recording proves nothing, because any values would pass."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.binding import bind_inputs
from torchport_compat.torch_utils.state import dry_run, preserve_state


def checked_parameters(module: nn.Module, allowed: Collection[str]) -> list[str]:
    """The names of the parameters that must have an effect: all but those under `allowed`."""
    names = [name for name, p in module.named_parameters() if p.is_floating_point() and p.numel()]
    for path in allowed:
        if not any(f"{name}.".startswith(f"{path}.") for name, _ in module.named_parameters()):
            raise ConfigError(f"The module has no parameter under {path!r}.{suggest(path, names)}")
    return [name for name in names if not f"{name}.".startswith(tuple(f"{p}." for p in allowed))]


def unused_parameters(
    module: nn.Module, names: Sequence[str], arguments: Any, passes: Callable[[], bool]
) -> list[str]:
    """Those of `names` that can be filled with noise while `passes()` stays true."""

    def unused(suspects: Sequence[str]) -> list[str]:
        with preserve_state(module):
            add_noise(module, suspects)
            if passes():
                return list(suspects)
        half = len(suspects) // 2
        return [*unused(suspects[:half]), *unused(suspects[half:])] if half else []

    suspects = _without_gradient(module, names, arguments) if names else []
    return unused(suspects) if suspects else []


def add_noise(module: nn.Module, names: Sequence[str]) -> None:
    """Drown these parameters in noise."""
    random = torch.Generator().manual_seed(0)
    for parameter in map(module.get_parameter, names):
        noise = torch.randn(parameter.shape, generator=random).to(parameter)
        parameter.data.add_(noise * (1 + parameter.data.abs().max()))


def _without_gradient(module: nn.Module, names: Sequence[str], arguments: Any) -> list[str]:
    """One backward pass clears nearly all parameters, so that few need a run of their own."""
    random = torch.Generator().manual_seed(0)
    with dry_run(module), torch.enable_grad():
        parameters = [module.get_parameter(name).requires_grad_() for name in names]
        bound = bind_inputs(module, trees.map_arrays(_copied, arguments))
        try:
            results = trees.tensors([module(*bound.args, **bound.kwargs)])
            outputs = [x for x in results if x.requires_grad]
            weights = [torch.randn(x.shape, generator=random).to(x) for x in outputs]
            gradients = torch.autograd.grad(outputs, parameters, weights, allow_unused=True)
        except RuntimeError:  # not every module can be differentiated, in evaluation mode or at all
            return list(names)
    pairs = zip(names, gradients, strict=True)
    return [name for name, g in pairs if g is None or not g.to_dense().nan_to_num().any()]


def _copied(array: Any) -> Any:
    return array.clone() if isinstance(array, torch.Tensor) else array
