"""Keras's gradient descent, and the optimizers that scale its step by past gradients."""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.adaptive import adadelta_step
from torchport.optim.base import Group
from torchport.optim.bucket import Bucket, add_ratio, add_scaled, average_squares
from torchport.optim.clock import LearningRate
from torchport.optim.keras.base import KerasOptimizer, divisors


class KerasSGD(KerasOptimizer):
    """Keras's SGD. With `a` for the slot `momentum`::

        a = momentum * a - rate * g
        w += a                              # or, with nesterov:
        w += momentum * a - rate * g

    Unlike torch's, the slot holds the rate, so a new rate applies to new gradients only.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        momentum: The decay rate of past updates.
        nesterov: Whether to use Nesterov's momentum.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.SGD([weight], 0.1, momentum=0.9, nesterov=True).step()
        >>> weight.data
        tensor([0.8100])
    """

    _slots = {"momentum": 0.0}

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(params, learning_rate, weight_decay, momentum=momentum, nesterov=nesterov)

    def _slot_names(self, group: Group) -> tuple[str, ...]:
        return ("momentum",) if group["momentum"] else ()

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        rate, momentum = bucket.varying(-group["lr"]), group["momentum"]
        if momentum:
            (moves,) = bucket.slots
            torch._foreach_mul_(moves, momentum)
            add_scaled(moves, bucket.grads, rate)
            add_scaled(bucket.params, moves, momentum if group["nesterov"] else 1.0)
        if group["nesterov"] or not momentum:
            add_scaled(bucket.params, bucket.grads, rate)


class KerasRMSprop(KerasOptimizer):
    """Keras's RMSprop. With `a` for the slot `momentum`::

        rms = rho * rms + (1 - rho) * g**2
        mg = rho * mg + (1 - rho) * g                       # if centered, else 0
        a = momentum * a + rate * g / sqrt(rms - mg**2 + epsilon)
        w -= a

    Without momentum, Keras before 2.11 added epsilon after the root: `epsilon_in_root=False`.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        rho: The decay rate of `rms` and `mg`.
        momentum: The decay rate of past updates.
        epsilon: A small constant that prevents division by zero.
        centered: Whether to divide by the gradient's variance, not its mean square.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.
        epsilon_in_root: Whether epsilon is added before the square root is taken, or after.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.RMSprop([weight], 0.1, rho=0.75).step()
        >>> weight.data
        tensor([0.8000])
    """

    _slots = {"rms": 0.0, "momentum": 0.0, "mg": 0.0}

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        weight_decay: float | None = None,
        epsilon_in_root: bool = True,
    ) -> None:
        settings = {"rho": rho, "momentum": momentum, "epsilon": epsilon, "centered": centered}
        super().__init__(
            params, learning_rate, weight_decay, **settings, epsilon_in_root=epsilon_in_root
        )

    def _slot_names(self, group: Group) -> tuple[str, ...]:
        return ("rms", *["momentum"] * bool(group["momentum"]), *["mg"] * group["centered"])

    def _takes_dense(self, group: Group) -> bool:
        return not group["momentum"]

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        squares, rho = bucket.slots[0], bucket.rounded(group["rho"])
        average_squares(squares, sizes, rho)
        if group["centered"]:
            means = bucket.slots[-1]
            torch._foreach_lerp_(means, bucket.grads, 1 - rho)
            squares = list(torch._foreach_addcmul(squares, means, means, -1))
        roots = divisors(squares, group["epsilon"], in_root=group["epsilon_in_root"])
        if not group["momentum"]:
            add_ratio(bucket.params, bucket.grads, roots, bucket.varying(-group["lr"]))
            return
        moves = bucket.slots[1]
        torch._foreach_mul_(moves, group["momentum"])
        add_ratio(moves, bucket.grads, roots, bucket.varying(group["lr"]))
        torch._foreach_sub_(bucket.params, moves)


class KerasAdagrad(KerasOptimizer):
    """Keras's Adagrad::

        accumulator += g**2
        w -= rate * g / sqrt(accumulator + epsilon)

    Keras before 2.11 added epsilon after the root: `epsilon_in_root=False`.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        initial_accumulator_value: The accumulator's value before the first step.
        epsilon: A small constant that prevents division by zero.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.
        epsilon_in_root: Whether epsilon is added before the square root is taken, or after.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.Adagrad([weight], 0.1).step()
        >>> weight.data
        tensor([0.9047])
    """

    _slots = {"accumulator": "initial_accumulator_value"}
    _has_decaying_slots = False

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
        epsilon_in_root: bool = True,
    ) -> None:
        settings = {"initial_accumulator_value": initial_accumulator_value, "epsilon": epsilon}
        super().__init__(
            params, learning_rate, weight_decay, **settings, epsilon_in_root=epsilon_in_root
        )

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        (sums,) = bucket.slots
        torch._foreach_addcmul_(sums, sizes, sizes)
        roots = divisors(sums, group["epsilon"], in_root=group["epsilon_in_root"])
        add_ratio(bucket.params, bucket.grads, roots, bucket.varying(-group["lr"]))


class KerasAdadelta(KerasOptimizer):
    """Keras's Adadelta. The rule is that of `AdadeltaOptimizer`.

    Args:
        params: The parameters to train, or groups of them.
        learning_rate: A number, or a function of the step.
        rho: The decay rate of both moving averages.
        epsilon: A small constant that prevents division by zero.
        weight_decay: Before each update, `w -= rate * weight_decay * w`.

    Example:
        >>> weight = nn.Parameter(torch.ones(1))
        >>> weight.grad = torch.ones(1)
        >>> torchport.optim.keras.Adadelta([weight], 1.0, epsilon=0.05).step()
        >>> weight.data
        tensor([0.2929])
    """

    _slots = {"accum_grad": 0.0, "accum_var": 0.0}

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
    ) -> None:
        super().__init__(params, learning_rate, weight_decay, rho=rho, epsilon=epsilon)

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        adadelta_step(bucket, group, sizes)
