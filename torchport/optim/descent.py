"""Gradient descent, plain and with momentum."""

import torch
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket, add_scaled
from torchport.optim.clock import LearningRate
from torchport_compat.torch_utils.torch_internals import fused_sgd


class GradientDescentOptimizer(TFOptimizer):
    """`tf.train.GradientDescentOptimizer`: `w -= rate * g`.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> GradientDescentOptimizer([weight], 0.1).step()
        >>> weight.data
        tensor([0.9000])
    """

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        use_locking: bool = False,
        name: str = "GradientDescent",
    ) -> None:
        super().__init__(params, learning_rate, name)

    def _update(self, bucket: Bucket, group: Group) -> None:
        add_scaled(bucket.params, bucket.grads, bucket.varying(-group["lr"]))


class MomentumOptimizer(TFOptimizer):
    """`tf.train.MomentumOptimizer`. With `a` for the slot `momentum`::

        a = momentum * a + g
        w -= rate * a                       # or, with use_nesterov:
        w -= rate * (g + momentum * a)

    The slot holds no rate, so a new rate applies to past gradients too.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        momentum: The decay rate of past gradients.
        use_locking: Accepted for compatibility. It has no effect.
        name: The name that TensorFlow gave this optimizer's slots.
        use_nesterov: Whether to use Nesterov's momentum.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> MomentumOptimizer([weight], 0.1, momentum=0.9, use_nesterov=True).step()
        >>> weight.data
        tensor([0.8100])
    """

    _slots = {"momentum": 0.0}
    _has_decaying_slots = True

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        momentum: float,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
    ) -> None:
        super().__init__(params, learning_rate, name, momentum=momentum, use_nesterov=use_nesterov)

    def _update(self, bucket: Bucket, group: Group) -> None:
        (velocities,) = bucket.slots
        rate, momentum = group["lr"], group["momentum"]
        if bucket.fusable and momentum:
            fused_sgd(
                bucket.params,
                bucket.grads,
                velocities,
                weight_decay=0.0,
                momentum=momentum,
                lr=rate,
                dampening=0.0,
                nesterov=group["use_nesterov"],
                maximize=False,
                is_first_step=False,
            )
            return
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(velocities, bucket.grads)
        if group["use_nesterov"]:
            add_scaled(bucket.params, bucket.grads, bucket.varying(-rate))
            rate = rate * momentum
        add_scaled(bucket.params, velocities, bucket.varying(-rate))
