"""A base for optimizers that TensorFlow code spelled out with assignments, such as BERT's."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket
from torchport.optim.clock import LearningRate
from torchport_compat.torch_utils.torch_internals import flatten_tensors, unflatten_tensors

_SMALL = 4096  # elements, below which copying a tensor costs less than a call on it


class CustomOptimizer(TFOptimizer):
    """An optimizer that is given by its rule for one tensor.

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, or a function of the step.
        **settings: Numbers that the rule finds in its group.

    Attributes:
        slots: The names of the tensors that are kept for each weight. They start at zero.
        elementwise: Whether the rule treats each element alone, with no norm or shape in it.
            Small weights are then updated together, as one vector, which is faster.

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

    slots: ClassVar[tuple[str, ...]] = ()
    elementwise: ClassVar[bool] = False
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
        rows = list(zip(bucket.params, bucket.grads, *bucket.slots, strict=True))
        is_plain = bucket.fusable and type(bucket.params[0]) is nn.Parameter  # and so not sharded
        limit = _SMALL if self.elementwise and is_plain else 0
        for weight, grad, *slots in (row for row in rows if row[0].numel() >= limit):
            torch._foreach_copy_([weight, *slots], list(self.update(group, weight, grad, *slots)))
        if small := [row for row in rows if row[0].numel() < limit]:
            weights, _, *slots = columns = list(zip(*small, strict=True))
            results = self.update(group, *map(flatten_tensors, columns))
            for old, new in zip([weights, *slots], results, strict=True):
                torch._foreach_copy_(old, unflatten_tensors(new, old))
