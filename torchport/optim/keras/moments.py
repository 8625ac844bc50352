"""Keras's Adam and its variants."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.adaptive import adam_step
from torchport.optim.base import Group
from torchport.optim.bucket import Bucket, add_ratio, average_squares
from torchport.optim.clock import LearningRate
from torchport.optim.keras.base import KerasOptimizer, divisors

_NEGLIGIBLE = 1e-12


class KerasAdam(KerasOptimizer):
    """Keras's Adam. The rule is that of `AdamOptimizer`.

    With `amsgrad`, it divides by the slot `vhat`, the largest `v` so far.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        beta_1, beta_2: The decay rates of `m` and `v`.
        epsilon: A small constant that prevents division by zero.
        amsgrad: Whether to divide by the largest `v` so far.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.

    Example:
        >>> weight = nn.Parameter(torch.zeros(1))
        >>> weight.grad = torch.tensor([-3.0])
        >>> torchport.optim.keras.Adam([weight], learning_rate=0.5).step()
        >>> round(weight.item(), 4)
        0.5
    """

    _slots = {"m": 0.0, "v": 0.0, "vhat": 0.0}
    _updates_absent_rows = True

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        settings = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon, "amsgrad": amsgrad}
        super().__init__(params, learning_rate, weight_decay, **settings)

    def _slot_names(self, group: Group) -> tuple[str, ...]:
        return ("m", "v", "vhat") if group["amsgrad"] else ("m", "v")

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        adam_step(bucket, group, group["beta_1"], group["beta_2"], sizes)


class KerasAdamW(KerasAdam):
    """Keras's AdamW: its Adam, with a weight decay by default.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.
        beta_1, beta_2: The decay rates of `m` and `v`.
        epsilon: A small constant that prevents division by zero.
        amsgrad: Whether to divide by the largest `v` so far.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.AdamW([weight], 0.1, weight_decay=0.5).step()
        >>> weight.data
        tensor([0.8500])
    """

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay)


class KerasAdamax(KerasOptimizer):
    """Keras's Adamax. At update `t`::

        m = beta_1 * m + (1 - beta_1) * g
        v = max(beta_2 * v, abs(g))
        w -= rate / (1 - beta_1**t) * m / (v + epsilon)

    torch adds epsilon inside the maximum.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        beta_1, beta_2: The decay rates of `m` and `v`.
        epsilon: A small constant that prevents division by zero.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.Adamax([weight], 0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    _slots = {"m": 0.0, "v": 0.0}
    _norm_order = 1

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
    ) -> None:
        settings = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(params, learning_rate, weight_decay, **settings)

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        (means, largest), beta_1 = bucket.slots, bucket.rounded(group["beta_1"])
        torch._foreach_lerp_(means, bucket.grads, 1 - beta_1)
        torch._foreach_mul_(largest, group["beta_2"])
        torch._foreach_maximum_(largest, torch._foreach_abs(sizes))
        rate = bucket.varying(-group["lr"] / (1 - beta_1**bucket.updates))
        add_ratio(bucket.params, means, torch._foreach_add(largest, group["epsilon"]), rate)


class KerasNadam(KerasOptimizer):
    """Keras's Nadam. At update `t`, with Adam's `m` and `v`::

        u(t) = beta_1 * (1 - 0.5 * 0.96**(schedule_decay * t))
        p(t) = u(1) * ... * u(t)
        move = u(t + 1) * m / (1 - p(t + 1)) + (1 - u(t)) * g / (1 - p(t))
        w -= rate * move / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Keras before 2.11 had `schedule_decay=0.004`. Each group keeps `p` as "momentum_product".

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        beta_1, beta_2: The decay rates of `m` and `v`.
        epsilon: A small constant that prevents division by zero.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.
        schedule_decay: How fast the momentum `u` rises.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.Nadam([weight], 0.1, beta_1=0.0).step()
        >>> weight.data
        tensor([0.9000])
    """

    _slots = {"m": 0.0, "v": 0.0}

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
        schedule_decay: float = 1.0,
    ) -> None:
        settings = {"beta_1": beta_1, "beta_2": beta_2, "epsilon": epsilon}
        super().__init__(
            params, learning_rate, weight_decay, **settings, schedule_decay=schedule_decay
        )

    def _step_group(self, number: int, group: Group) -> None:
        step = max((self.state.get(p, {}).get("step", 0) for p in group["params"]), default=0)
        if "momentum_product" not in group:
            group["momentum_product"] = momentum_product(group, step)
        group["momentum_product"] *= _momentum(group, step + 1)
        super()._step_group(number, group)

    def _update_rows(
        self, parameter: Tensor, slots: list[Tensor], updates: int, group: Group
    ) -> None:
        """All rows of the slots decay, but only the weights that were looked up move."""
        grad, before = parameter.grad, parameter.clone()
        assert grad is not None
        dense = grad.to_dense()
        is_used = (dense != 0).any(1)
        if grad.is_sparse:
            is_used[grad.coalesce().indices()[0]] = True
        self._update_and_flush(
            Bucket([parameter], [dense], [[slot] for slot in slots], updates, False), group
        )
        parameter.copy_(torch.where(is_used[:, None], parameter, before))

    _update_nonzero_rows = _update_rows

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        (means, squares), step = bucket.slots, bucket.updates
        beta_1, beta_2 = bucket.rounded(group["beta_1"]), bucket.rounded(group["beta_2"])
        torch._foreach_lerp_(means, bucket.grads, 1 - beta_1)
        average_squares(squares, sizes, beta_2)
        corrected = torch._foreach_div(squares, bucket.varying(1 - beta_2**step))
        roots = divisors(list(corrected), group["epsilon"])
        now, following = _momentum(group, step), _momentum(group, step + 1)
        product = group["momentum_product"]
        shares = following / (1 - product * following), (1 - now) / (1 - product)
        for values, share in zip((means, bucket.grads), shares, strict=True):
            add_ratio(bucket.params, values, roots, bucket.varying(-group["lr"] * share))


def momentum_product(group: Group, step: int) -> float:
    """Nadam's `p` after `step` updates."""
    if not group["beta_1"]:
        return float(step == 0)
    counted = min(step, math.ceil(math.log(_NEGLIGIBLE, group["beta_1"])))
    return math.prod((_momentum(group, t + 1) for t in range(counted)), start=1.0)


def _momentum(group: Group, step: int) -> float:
    return float(group["beta_1"] * (1 - 0.5 * 0.96 ** (group["schedule_decay"] * step)))
