"""Keeping pruned weights at zero, in place, so that parameters keep their names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Masks:
    """The masks of a model's parameters, by name.

    In TensorFlow a layer computes with `mask * stored`. A pruned weight then gets no gradient, but
    momentum goes on moving its stored value, and that value is what the next update ranks. Here a
    parameter is always masked, and the stored values of its pruned weights are kept beside it as
    its *drift*. They are put back only while the optimizer runs.

    Attributes:
        pruned: 1 where a weight is pruned. While bound, it has its parameter's dtype and device.
        drift: The stored value of each pruned weight, and 0 elsewhere.
        fixed: True where a weight is pruned for good, whatever an update decides.
        held: The parameters whose mask was taken from their zeros, and has not changed since.
        changes: How many times a mask has been replaced.
    """

    def __init__(self) -> None:
        self.pruned: dict[str, Tensor] = {}
        self.drift: dict[str, Tensor] = {}
        self.fixed: dict[str, Tensor] = {}
        self.held: set[str] = set()
        self.changes = 0
        self._parameters: Mapping[str, nn.Parameter] = {}
        self._is_updating = False

    @torch.no_grad()
    def bind(
        self,
        parameters: Mapping[str, nn.Parameter],
        masked: Collection[str] = (),
        drifting: Collection[str] = (),
    ) -> None:
        """Take hold of `parameters`. Each of `masked` gets a mask if it has none."""
        self._parameters = parameters
        self.pruned = {
            name: _like(parameters[name], self.pruned.get(name))
            for name in dict.fromkeys([*self.pruned, *masked])
        }
        self.drift = {name: _like(parameters[name], self.drift.get(name)) for name in drifting}
        self.fixed = {name: fixed.to(parameters[name].device) for name, fixed in self.fixed.items()}

    def drop_stale(self, parameters: Mapping[str, nn.Parameter]) -> list[str]:
        """Forget the masks that the weights no longer follow, and return those weights' names."""
        stale = []
        for name, pruned in list(self.pruned.items()):
            weight = parameters.get(name)
            if weight is not None and weight.shape == pruned.shape:
                if not weight.detach().cpu()[pruned.cpu().bool()].any():
                    continue
                stale.append(name)
            for tensors in (self.pruned, self.drift, self.fixed):
                tensors.pop(name, None)
            self.held.discard(name)
        return stale

    def release(self) -> None:
        """Let go of the parameters, which a move between devices may replace, and of the device."""
        self.finish_update()
        self.load_state_dict(self.state_dict())
        self._parameters = {}

    @torch.no_grad()
    def before_update(self) -> None:
        """Mask the gradients, and show the optimizer the stored weights."""
        grads, masks = [], []
        for name, pruned in self.pruned.items():
            parameter = self._parameters[name]
            if (grad := parameter.grad) is None:
                continue
            if grad.is_sparse:
                parameter.grad = grad * (1 - pruned)
            else:
                grads.append(grad)
                masks.append(pruned)
        _zero(grads, masks)
        self._show_drift()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Have the weights masked within the block, though an update may have begun."""
        was_updating = self._is_updating
        self.finish_update()
        yield
        if was_updating:
            self._show_drift()

    @torch.no_grad()
    def apply(self) -> None:
        """Zero the pruned weights, after noting where the optimizer has moved them."""
        if self.drift and self._is_updating:
            masks = [self.pruned[name] for name in self.drift]
            moved = torch._foreach_mul(self._select(self.drift), masks)
            self.drift = dict(zip(self.drift, moved, strict=True))
        self._is_updating = False
        _zero(self._select(self.pruned), list(self.pruned.values()))

    @torch.no_grad()
    def apply_to(self, copies: Mapping[Tensor, Tensor]) -> None:
        """Zero the pruned weights in a copy of each parameter, such as its average."""
        for name, pruned in self.pruned.items():
            copy = copies[self._parameters[name]]
            _zero([copy], [pruned.to(copy)])

    def finish_update(self) -> None:
        """`apply`, if an update was begun and the optimizer skipped its step or failed in it."""
        if self._is_updating:
            self.apply()

    def stored(self, name: str) -> Tensor:
        """A parameter's weights as TensorFlow would store them: the pruned ones have drifted."""
        weight = self._parameters[name].detach()
        return weight + self.drift[name] if name in self.drift else weight

    @torch.no_grad()
    def replace(self, name: str, pruned: Tensor) -> None:
        """Prune exactly the weights marked True. Those that come back take their stored values."""
        if name in self.fixed:
            pruned = pruned | self.fixed[name]
        parameter = self._parameters[name]
        if name in self.drift:
            parameter.add_(self.drift[name])
            self.drift[name].zero_()
        self.pruned[name].copy_(pruned)
        self.changes += 1
        self.held.discard(name)
        _zero([parameter], [self.pruned[name]])

    def hold_zeros(self, names: Iterable[str], *, for_good: bool = False) -> None:
        """Prune the weights that are zero now. All zeros is an initial value, and is left alone."""
        for name in names:
            is_zero = self._parameters[name] == 0
            pruned = (is_zero & ~is_zero.all()) | self.pruned[name].bool()
            self.replace(name, pruned)
            if for_good:
                self.fixed[name] = pruned
            else:
                self.held.add(name)

    def lift(self, names: Iterable[str]) -> None:
        """Let the pruned weights of these parameters train again, from zero."""
        for name in names:
            if name in self.drift:
                self.drift[name].zero_()
            self.replace(name, torch.zeros_like(self.pruned[name], dtype=torch.bool))

    def sparsities(self) -> dict[str, Tensor]:
        """The pruned fraction of each masked parameter, and under "total" of all together."""
        zeros = {name: pruned.sum(dtype=torch.float32) for name, pruned in self.pruned.items()}
        fractions = {name: zeros[name] / self.pruned[name].numel() for name in zeros}
        if zeros:
            size = sum(pruned.numel() for pruned in self.pruned.values())
            fractions["total"] = torch.stack(list(zeros.values())).sum() / size
        return fractions

    def kept(self) -> dict[str, Tensor]:
        """The masks as TensorFlow has them, True where a weight is kept, on the CPU."""
        return {name: pruned.cpu() == 0 for name, pruned in self.pruned.items()}

    def state_dict(self) -> dict[str, Any]:
        """Copies of everything, on the CPU."""
        return {
            "masks": self.kept(),
            "drift": {name: drift.to("cpu", copy=True) for name, drift in self.drift.items()},
            "fixed": {name: fixed.cpu() for name, fixed in self.fixed.items()},
            "held": sorted(self.held),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the masks in `state`. They act from the next `bind`."""
        self.pruned = {name: mask == 0 for name, mask in state["masks"].items()}
        self.drift = dict(state["drift"])
        self.fixed = dict(state["fixed"])
        self.held = set(state["held"])
        self._parameters = {}
        self._is_updating = False

    @torch.no_grad()
    def _show_drift(self) -> None:
        if self.drift and not self._is_updating:
            torch._foreach_add_(self._select(self.drift), list(self.drift.values()))
        self._is_updating = True

    def _select(self, names: Collection[str]) -> list[Tensor]:
        return [self._parameters[name] for name in names]


def _like(parameter: Tensor, values: Tensor | None) -> Tensor:
    """`values`, or zeros, in a tensor of its own that is laid out like `parameter`."""
    zeros = torch.zeros_like(parameter, requires_grad=False)
    return zeros if values is None else zeros.copy_(values.to(parameter.dtype))


def _zero(tensors: list[Tensor], pruned: list[Tensor]) -> None:
    # x - x * pruned gives +0.0, where x * kept would leave -0.0 in saved weights.
    if tensors:
        torch._foreach_addcmul_(tensors, tensors, pruned, -1)
