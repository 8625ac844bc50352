"""The optimizers with L1 and L2 penalties of their own, which set weights to exactly zero.

Their formulas use `shrink(x, t) = sign(x) * max(abs(x) - t, 0)`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket, Scalar, add_scaled
from torchport.optim.clock import LearningRate


class ProximalGradientDescentOptimizer(TFOptimizer):
    """`tf.train.ProximalGradientDescentOptimizer`.

    `w = shrink(w - rate * g, rate * l1) / (1 + rate * l2)`

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        l1_regularization_strength: `l1` in the formula.
        l2_regularization_strength: `l2` in the formula.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> ProximalGradientDescentOptimizer([weight], 0.1, l1_regularization_strength=1.0).step()
        >>> weight.data
        tensor([0.8000])
    """

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "ProximalGradientDescent",
    ) -> None:
        penalties = _as_settings(l1_regularization_strength, l2_regularization_strength)
        super().__init__(params, learning_rate, name, **penalties)

    def _update(self, bucket: Bucket, group: Group) -> None:
        rate, (l1, l2) = group["lr"], _penalties(group)
        add_scaled(bucket.params, bucket.grads, bucket.varying(-rate))
        if l1:
            _shrink(bucket.params, [bucket.varying(rate * l1)] * len(bucket.params))
        if l2:
            torch._foreach_div_(bucket.params, bucket.varying(1 + rate * l2))


class ProximalAdagradOptimizer(TFOptimizer):
    """`tf.train.ProximalAdagradOptimizer`.

    Proximal gradient descent at Adagrad's rate for each weight::

        accumulator += g**2
        r = rate / sqrt(accumulator)
        w = shrink(w - r * g, r * l1) / (1 + r * l2)

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        initial_accumulator_value: The accumulator's value before the first step.
        l1_regularization_strength: `l1` in the formula.
        l2_regularization_strength: `l2` in the formula.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> ProximalAdagradOptimizer([weight], 0.1).step()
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
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "ProximalAdagrad",
    ) -> None:
        super().__init__(
            params,
            learning_rate,
            name,
            initial_accumulator_value=initial_accumulator_value,
            **_as_settings(l1_regularization_strength, l2_regularization_strength),
        )

    def _update(self, bucket: Bucket, group: Group) -> None:
        (sums,) = bucket.slots
        l1, l2 = _penalties(group)
        torch._foreach_addcmul_(sums, bucket.grads, bucket.grads)
        rates = torch._foreach_rsqrt(sums)
        torch._foreach_mul_(rates, bucket.varying(group["lr"]))
        torch._foreach_addcmul_(bucket.params, bucket.grads, rates, -1)
        if l1:
            _shrink(bucket.params, torch._foreach_mul(rates, l1))
        if l2:
            torch._foreach_mul_(rates, l2)
            torch._foreach_add_(rates, 1.0)
            torch._foreach_div_(bucket.params, rates)


class AdagradDAOptimizer(TFOptimizer):
    """`tf.train.AdagradDAOptimizer`. With `t` for the global step plus one::

        gradient_accumulator += g
        gradient_squared_accumulator += g**2
        w = -rate * shrink(gradient_accumulator, t * l1)
            / (sqrt(gradient_squared_accumulator) + rate * t * l2)

    The weights are computed from the slots alone: their first values are forgotten at once.
    `global_step` is the number of the first step, and the optimizer counts on from it.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        global_step: The number of the first step.
        initial_gradient_squared_accumulator_value: That accumulator's value before the first step.
        l1_regularization_strength: `l1` in the formula.
        l2_regularization_strength: `l2` in the formula.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> AdagradDAOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([-0.0953])
    """

    _slots = {
        "gradient_accumulator": 0.0,
        "gradient_squared_accumulator": "initial_gradient_squared_accumulator_value",
    }

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        global_step: int = 0,
        initial_gradient_squared_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "AdagradDA",
    ) -> None:
        super().__init__(
            params,
            learning_rate,
            name,
            initial_gradient_squared_accumulator_value=initial_gradient_squared_accumulator_value,
            **_as_settings(l1_regularization_strength, l2_regularization_strength),
        )
        self.set_global_step(global_step)

    def _update(self, bucket: Bucket, group: Group) -> None:
        sums, squares = bucket.slots
        rate, steps, (l1, l2) = group["lr"], group["global_step"] + 1, _penalties(group)
        torch._foreach_add_(sums, bucket.grads)
        torch._foreach_addcmul_(squares, bucket.grads, bucket.grads)
        torch._foreach_copy_(bucket.params, sums)
        if l1:
            _shrink(bucket.params, [bucket.varying(steps * l1)] * len(sums))
        divisors = torch._foreach_sqrt(squares)
        if l2:
            # As a list: given one tensor, torch would read it back to the host.
            penalties = [bucket.varying(rate * steps * l2)] * len(sums)
            torch._foreach_add_(divisors, penalties)  # type: ignore[arg-type]
        torch._foreach_mul_(bucket.params, bucket.varying(-rate))
        torch._foreach_div_(bucket.params, divisors)


class FtrlOptimizer(TFOptimizer):
    """`tf.train.FtrlOptimizer`. With `p` for `-learning_rate_power`::

        linear += g + 2 * l2_shrinkage * w - ((accum + g**2)**p - accum**p) / rate * w
        accum += g**2
        w = -shrink(linear, l1) / (accum**p / rate + 2 * l2)

    A step at a rate of zero, which TensorFlow refuses, changes nothing.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        learning_rate_power: How fast the rate falls as gradients accumulate. Zero keeps it fixed.
        initial_accumulator_value: The accumulator's value before the first step.
        l1_regularization_strength: `l1` in the formula.
        l2_regularization_strength: `l2` in the formula.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.
        accum_name, linear_name: Accepted for compatibility. They have no effect.
        l2_shrinkage_regularization_strength: `l2_shrinkage` in the formula.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> FtrlOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([0.6031])
    """

    _slots = {"accum": "initial_accumulator_value", "linear": 0.0}

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        use_locking: bool = False,
        name: str = "Ftrl",
        accum_name: str | None = None,
        linear_name: str | None = None,
        l2_shrinkage_regularization_strength: float = 0.0,
    ) -> None:
        super().__init__(
            params,
            learning_rate,
            name,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            **_as_settings(l1_regularization_strength, l2_regularization_strength),
        )

    def _update(self, bucket: Bucket, group: Group) -> None:
        if not group["lr"]:
            return
        sums, linears = bucket.slots
        power, (l1, l2) = -group["learning_rate_power"], _penalties(group)
        rate = bucket.varying(group["lr"])

        changes = torch._foreach_pow(sums, power)
        torch._foreach_addcmul_(sums, bucket.grads, bucket.grads)
        divisors = torch._foreach_pow(sums, power)
        torch._foreach_sub_(changes, divisors)
        torch._foreach_div_(changes, rate)
        if shrinkage := group["l2_shrinkage_regularization_strength"]:
            torch._foreach_add_(changes, 2 * shrinkage)
        torch._foreach_add_(linears, torch._foreach_addcmul(bucket.grads, changes, bucket.params))

        torch._foreach_div_(divisors, bucket.varying(-group["lr"]))
        # Where no gradient has come and `accum` began at zero, the weight is 0 and not 0 / 0.
        torch._foreach_sub_(divisors, max(2 * l2, torch.finfo(sums[0].dtype).tiny))
        torch._foreach_copy_(bucket.params, linears)
        if l1:
            _shrink(bucket.params, [l1] * len(linears))
        torch._foreach_div_(bucket.params, divisors)


def _as_settings(l1: float, l2: float) -> dict[str, float]:
    return {"l1_regularization_strength": l1, "l2_regularization_strength": l2}


def _penalties(group: Group) -> tuple[float, float]:
    return group["l1_regularization_strength"], group["l2_regularization_strength"]


def _shrink(values: list[Tensor], thresholds: Sequence[Scalar]) -> None:
    signs = torch._foreach_sign(values)
    torch._foreach_abs_(values)
    torch._foreach_sub_(values, thresholds)  # type: ignore[arg-type]
    torch._foreach_clamp_min_(values, 0.0)
    torch._foreach_mul_(values, signs)
