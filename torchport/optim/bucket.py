"""Lists of tensors that take the same update, and the operations that the update rules share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

Scalar = float | Tensor


@dataclass(slots=True)
class Bucket:
    """Parameters of one group, device, dtype and age, with their gradients and slots.

    Attributes:
        slots: For each of the optimizer's slot names, one tensor per parameter.
        updates: How many updates these parameters have had, this one included.
        fusable: Whether torch's fused kernels can take these tensors.
    """

    params: list[Tensor]
    grads: list[Tensor]
    slots: list[list[Tensor]]
    updates: int
    fusable: bool

    def varying(self, value: float) -> Scalar:
        """Prepare a number that changes between steps, so that XLA compiles the step only once."""
        like = self.params[0]
        if like.device.type != "xla":
            return value
        # XLA would compile a tensor of no dimensions into the graph whenever it held 0 or 1.
        return torch.tensor([value], dtype=like.dtype).to(like.device)[0]

    def rounded(self, decay: float) -> float:
        """Round a decay as TensorFlow does: in float32, 1 - 0.9999 is off by 1.7e-4 of itself."""
        return decay if self.params[0].dtype == torch.float64 else _to_float32(decay)

    def late_steps(self) -> list[Tensor]:
        """Step counts for a fused kernel, so high that its own bias correction is exactly 1."""
        return [_late_step(self.params[0].device)] * len(self.params)


def add_scaled(targets: list[Tensor], values: Sequence[Tensor], scale: Scalar) -> None:
    """`target += scale * value`"""
    if isinstance(scale, Tensor):
        torch._foreach_add_(targets, torch._foreach_mul(list(values), scale))
    else:
        torch._foreach_add_(targets, list(values), alpha=scale)


def add_ratio(
    targets: list[Tensor], values: list[Tensor], divisors: Sequence[Tensor], scale: Scalar
) -> None:
    """`target += scale * value / divisor`"""
    if isinstance(scale, Tensor):
        add_scaled(targets, torch._foreach_div(values, list(divisors)), scale)
    else:
        torch._foreach_addcdiv_(targets, values, list(divisors), scale)


def average_squares(averages: list[Tensor], values: Sequence[Tensor], decay: float) -> None:
    """`average = decay * average + (1 - decay) * value**2`"""
    torch._foreach_mul_(averages, decay)
    torch._foreach_addcmul_(averages, list(values), list(values), 1 - decay)


def padded_roots(values: list[Tensor], epsilon: float) -> list[Tensor]:
    """`sqrt(value + epsilon)`"""
    roots = torch._foreach_add(values, epsilon)
    torch._foreach_sqrt_(roots)
    return list(roots)


@cache
def _to_float32(value: float) -> float:
    return torch.tensor(value, dtype=torch.float32, device="cpu").item()


@cache
def _late_step(device: torch.device) -> Tensor:
    return torch.tensor(1e30, dtype=torch.float32, device=device)
