"""The optimizers that scale each weight's step by the size of its past gradients."""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket, add_ratio, add_scaled, average_squares, padded_roots
from torchport.optim.clock import LearningRate
from torchport_compat.torch_utils.torch_internals import fused_adagrad, fused_adam


class AdamOptimizer(TFOptimizer):
    """`tf.train.AdamOptimizer`. At update `t`::

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w -= rate * sqrt(1 - beta2**t) / (1 - beta1**t) * m / (sqrt(v) + epsilon)

    torch adds epsilon after correcting `v`, so its first steps on small gradients are longer.
    A sparse gradient counts as zero in the rows that it leaves out, and those rows still move.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        beta1, beta2: The decay rates of `m` and `v`.
        epsilon: A small constant that prevents division by zero.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> AdamOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    _slots = {"m": 0.0, "v": 0.0}
    _has_decaying_slots = True
    _updates_absent_rows = True

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        use_locking: bool = False,
        name: str = "Adam",
    ) -> None:
        super().__init__(params, learning_rate, name, beta1=beta1, beta2=beta2, epsilon=epsilon)

    def _update(self, bucket: Bucket, group: Group) -> None:
        adam_step(bucket, group, group["beta1"], group["beta2"], bucket.grads)


class RMSPropOptimizer(TFOptimizer):
    """`tf.train.RMSPropOptimizer`. With `a` for the slot `momentum`::

        rms = decay * rms + (1 - decay) * g**2
        mg = decay * mg + (1 - decay) * g                   # if centered, else 0
        a = momentum * a + rate * g / sqrt(rms - mg**2 + epsilon)
        w -= a

    In torch, `rms` starts at 0 and not 1, epsilon is outside the root, and `a` holds no rate.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        decay: The decay rate of `rms` and `mg`.
        momentum: The decay rate of past updates.
        epsilon: A small constant that prevents division by zero.
        use_locking: Accepted for compatibility. It has no effect.
        centered: Whether to divide by the gradient's variance, not its mean square.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> RMSPropOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    _slots = {"rms": 1.0, "mg": 0.0, "momentum": 0.0}
    _has_decaying_slots = True

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        decay: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        name: str = "RMSProp",
    ) -> None:
        settings = {"decay": decay, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(params, learning_rate, name, **settings)

    def _slot_names(self, group: Group) -> tuple[str, ...]:
        return ("rms", "mg", "momentum") if group["centered"] else ("rms", "momentum")

    def _update(self, bucket: Bucket, group: Group) -> None:
        squares, moves = bucket.slots[0], bucket.slots[-1]
        decay = bucket.rounded(group["decay"])
        average_squares(squares, bucket.grads, decay)
        if group["centered"]:
            means = bucket.slots[1]
            torch._foreach_lerp_(means, bucket.grads, 1 - decay)
            squares = list(torch._foreach_addcmul(squares, means, means, -1))
            torch._foreach_clamp_min_(squares, 0.0)  # rounding can leave a variance below zero
        divisors = padded_roots(squares, group["epsilon"])
        torch._foreach_mul_(moves, group["momentum"])
        add_ratio(moves, bucket.grads, divisors, bucket.varying(group["lr"]))
        torch._foreach_sub_(bucket.params, moves)


class AdagradOptimizer(TFOptimizer):
    """`tf.train.AdagradOptimizer`::

        accumulator += g**2
        w -= rate * g / sqrt(accumulator)

    In torch the accumulator starts at 0, so the first step has the full length of the rate.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        initial_accumulator_value: The accumulator's value before the first step.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> AdagradOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([0.9047])
    """

    _slots = {"accumulator": "initial_accumulator_value"}
    _positive_settings = ("initial_accumulator_value",)

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        initial_accumulator_value: float = 0.1,
        use_locking: bool = False,
        name: str = "Adagrad",
    ) -> None:
        super().__init__(
            params, learning_rate, name, initial_accumulator_value=initial_accumulator_value
        )

    def _update(self, bucket: Bucket, group: Group) -> None:
        (sums,) = bucket.slots
        if bucket.fusable and bucket.params[0].is_cpu:
            fused_adagrad(
                bucket.params,
                bucket.grads,
                sums,
                bucket.late_steps(),
                lr=group["lr"],
                lr_decay=0.0,
                weight_decay=0.0,
                eps=0.0,
                maximize=False,
            )
            return
        torch._foreach_addcmul_(sums, bucket.grads, bucket.grads)
        divisors = torch._foreach_sqrt(sums)
        add_ratio(bucket.params, bucket.grads, divisors, bucket.varying(-group["lr"]))


class AdadeltaOptimizer(TFOptimizer):
    """`tf.train.AdadeltaOptimizer`.

    The rule is torch's, with other defaults::

        accum = rho * accum + (1 - rho) * g**2
        u = g * sqrt(accum_update + epsilon) / sqrt(accum + epsilon)
        accum_update = rho * accum_update + (1 - rho) * u**2
        w -= rate * u

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        rho: The decay rate of both moving averages.
        epsilon: A small constant that prevents division by zero.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> AdadeltaOptimizer([weight], 1.0, epsilon=0.05).step()
        >>> weight.data
        tensor([0.2929])
    """

    _slots = {"accum": 0.0, "accum_update": 0.0}
    _has_decaying_slots = True

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-8,
        use_locking: bool = False,
        name: str = "Adadelta",
    ) -> None:
        super().__init__(params, learning_rate, name, rho=rho, epsilon=epsilon)

    def _update(self, bucket: Bucket, group: Group) -> None:
        adadelta_step(bucket, group, bucket.grads)


def adam_step(
    bucket: Bucket, group: Group, beta1: float, beta2: float, sizes: list[Tensor]
) -> None:
    """Adam's rule, which squares `sizes` for the gradients. A third slot makes it AMSGrad."""
    means, squares, *largest = bucket.slots
    beta1, beta2 = bucket.rounded(beta1), bucket.rounded(beta2)
    rate = group["lr"] * math.sqrt(1 - beta2**bucket.updates) / (1 - beta1**bucket.updates)
    if bucket.fusable and sizes is bucket.grads:
        fused_adam(
            bucket.params,
            bucket.grads,
            means,
            squares,
            largest[0] if largest else [],
            bucket.late_steps(),
            lr=rate,
            beta1=beta1,
            beta2=beta2,
            weight_decay=0.0,
            eps=group["epsilon"],
            amsgrad=bool(largest),
            maximize=False,
        )
        return
    torch._foreach_lerp_(means, bucket.grads, 1 - beta1)
    average_squares(squares, sizes, beta2)
    if largest:
        torch._foreach_maximum_(largest[0], squares)
    divisors = torch._foreach_sqrt(bucket.slots[-1])
    torch._foreach_add_(divisors, group["epsilon"])
    add_ratio(bucket.params, means, divisors, bucket.varying(-rate))


def adadelta_step(bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
    """Adadelta's rule, which squares `sizes` for the gradients."""
    squares, squared_moves = bucket.slots
    rho, epsilon = bucket.rounded(group["rho"]), group["epsilon"]
    average_squares(squares, sizes, rho)
    ratios = padded_roots(squared_moves, epsilon)
    torch._foreach_div_(ratios, padded_roots(squares, epsilon))
    moves = torch._foreach_mul(ratios, bucket.grads)
    is_plain = sizes is bucket.grads
    average_squares(squared_moves, moves if is_plain else torch._foreach_mul(ratios, sizes), rho)
    add_scaled(bucket.params, moves, bucket.varying(-group["lr"]))
