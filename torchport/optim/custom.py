"""A base for optimizers that TensorFlow code spelled out with assignments, such as BERT's."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket
from torchport.optim.clock import LearningRate


class CustomOptimizer(TFOptimizer):
    """An optimizer that is given by its rule for one tensor.

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, or a function of the step.
        **settings: Numbers that the rule finds in its group.

    Example:
        >>> class Sign(CustomOptimizer):
        ...     def update(self, group, weight, grad):
        ...         return [weight - group["lr"] * grad.sign()]
        >>> weight = nn.Parameter(torch.zeros(1))
        >>> weight.grad = torch.tensor([-3.0])
        >>> Sign([weight], 0.5).step()
        >>> weight.item()
        0.5
    """

    slots: ClassVar[tuple[str, ...]] = ()  # each starts at zero
    _updates_absent_rows = True

    def __init_subclass__(cls) -> None:
        cls._slots = dict.fromkeys(cls.slots, 0.0)

    def __init__(self, params: ParamsT, learning_rate: LearningRate, **settings: Any) -> None:
        super().__init__(params, learning_rate, type(self).__name__, **settings)

    def update(self, group: Group, weight: Tensor, grad: Tensor, *slots: Any) -> Sequence[Tensor]:
        """New tensors for the weight and each slot. `group` also has "lr" and "global_step"."""
        raise NotImplementedError

    def _update(self, bucket: Bucket, group: Group) -> None:
        group = group | {"lr": bucket.varying(group["lr"])}
        for weight, grad, *slots in zip(bucket.params, bucket.grads, *bucket.slots, strict=True):
            torch._foreach_copy_([weight, *slots], list(self.update(group, weight, grad, *slots)))
