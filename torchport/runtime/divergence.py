"""Keeping state that training has made NaN or infinite out of checkpoints and later runs."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.runtime.fit_state import NanLossError
from torchport_compat.errors import TorchportError

Counts = tuple[int, int]  # NaNs apart from infinities, since a user's infinity may turn into one


class Divergence:
    """Compares a module with how it began, since a user may put infinities there on purpose."""

    def __init__(self) -> None:
        self._own: dict[str, Counts] | None = None  # None once a fit has ended well

    def start(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        """Note the user's own values. Raises if an earlier fit failed and left others."""
        if self._own is None:
            self._own = dict(_non_finite(module, optimizers))
        elif name := self._first_new(module, optimizers):
            raise TorchportError(
                f"{name} has been NaN or infinite since training diverged, and there is no "
                "checkpoint to go back to. Build the module again."
            )

    def check(self, module: nn.Module, optimizers: Iterable[Optimizer], step: int) -> None:
        """Raise if training has ruined anything, whether or not a loss has shown it."""
        if name := self._first_new(module, optimizers):
            raise NanLossError(f"{name} is NaN or infinite after step {step}")

    def finish(self) -> None:
        self._own = None

    def _first_new(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> str | None:
        if (own := self._own) is None:
            return None
        for name, (nans, infinities) in _non_finite(module, optimizers):
            own_nans, own_infinities = own.get(name, (0, 0))
            if nans > own_nans or infinities > own_infinities:
                return name
        return None


def _non_finite(module: nn.Module, optimizers: Iterable[Optimizer]) -> Iterator[tuple[str, Counts]]:
    names: dict[Tensor, str] = {parameter: name for name, parameter in module.named_parameters()}
    for parameter, name in names.items():
        if count := _count(parameter):
            yield name, count
    for name, buffer in module.named_buffers():
        # A layer may make its mask of -inf at its first call.
        if (count := _count(buffer, allows_masks=True)) and name in module.state_dict():
            yield name, count
    for optimizer in optimizers:
        for parameter, slots in optimizer.state.items():
            for slot, value in slots.items():
                if isinstance(value, Tensor) and (count := _count(value)):
                    yield f"The optimizer's {slot} for {names.get(parameter)}", count


def _count(tensor: Tensor, *, allows_masks: bool = False) -> Counts | None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return None
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.element_size() == 1:
        return None
    values: Tensor = tensor.detach()
    values = values.to_local() if hasattr(values, "to_local") else values  # one rank's shard
    values = values.cpu() if values.device.type == "xla" else values  # or each would be compiled
    if values.sum().isfinite():  # the usual case, in one pass and with no copy
        return None
    infinite = values.isinf() & (values != -torch.inf) if allows_masks else values.isinf()
    return int(values.isnan().sum()), int(infinite.sum())
