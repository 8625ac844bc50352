"""Putting a recipe's learning rates, weight decay and freezing into effect on optimizers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.recipes.schedule import Schedule
from torchport_compat.recipes.modifiers import Rate, Trainable, WeightDecay
from torchport_compat.torch_utils.optimizers import parameters_of


class OptimizerSettings:
    """Applies a schedule, whose recipe must hold exact names, to every optimizer.

    A parameter is frozen by dropping its gradient. `requires_grad` stays as it is, because
    DistributedDataParallel and `torch.compile` go by what it was when they began.

    Args:
        optimizers: Each optimizer, and the multiple of the recipe's rate that it takes.
        thawed: Parameters that the model froze and only the recipe lets train.
    """

    def __init__(
        self,
        schedule: Schedule,
        optimizers: Mapping[Optimizer, float],
        parameters: Mapping[str, nn.Parameter],
        thawed: Iterable[str] = (),
        *,
        sets_rate: bool = True,
    ) -> None:
        recipe = schedule.recipe
        self._schedule, self._optimizers, self._parameters = schedule, optimizers, parameters
        self._sets_rate = sets_rate and bool(recipe.of_type(Rate))
        self._sets_decay = bool(recipe.of_type(WeightDecay))
        self._switches = [(m, *schedule.span(m)) for m in recipe.of_type(Trainable)]
        self._thawed = list(thawed)
        self._rate: float | None = None  # an optimizer's own schedule overwrites it after the step
        self._check()

    @property
    def learning_rate(self) -> float | None:
        """The first parameter group's rate before its factor, if the recipe has a say in rates."""
        if self._rate is not None:
            return self._rate
        for optimizer, factor in self._optimizers.items() if self._sets_rate else ():
            if factor:
                return float(optimizer.param_groups[0]["lr"]) / factor
        return None

    def set_rates(self, step: int) -> None:
        """Set the rates for the update that follows `step` complete ones."""
        for optimizer, factor in self._optimizers.items() if self._sets_rate else ():
            for index, group in enumerate(optimizer.param_groups):
                if (rate := self._schedule.learning_rate(step, index)) is None:
                    continue
                if index == 0:
                    self._rate = rate
                if isinstance(group["lr"], Tensor):
                    group["lr"].fill_(rate * factor)
                else:
                    group["lr"] = rate * factor

    def prepare_update(self, optimizer: Optimizer, step: int) -> None:
        """Drop the gradients of frozen parameters, and see to the weight decay."""
        trainable = dict.fromkeys(self._thawed, False)
        for switch, begin, end in self._switches:
            if begin <= step < end:
                trainable |= {pattern.text: switch.trainable for pattern in switch.params}
        for name, is_trainable in trainable.items():
            if not is_trainable:
                self._parameters[name].grad = None
        for index, group in enumerate(optimizer.param_groups if self._sets_decay else ()):
            if (decay := self._schedule.weight_decay(step, index)) is not None:
                _decay(group, decay)

    def _check(self) -> None:
        recipe = self._schedule.recipe
        count = max((len(optimizer.param_groups) for optimizer in self._optimizers), default=0)
        for setting in recipe.modifiers:
            if isinstance(setting, Rate | WeightDecay):
                for index in setting.param_groups or ():
                    if index >= count:
                        setting.refuse(
                            f"there is no parameter group {index}",
                            f"The optimizer has {count}, counted from 0.",
                        )
        trained = set(parameters_of(*self._optimizers))
        for switch in recipe.of_type(Trainable):
            for name in (pattern.text for pattern in switch.params if switch.trainable):
                if name in self._thawed and self._parameters[name] not in trained:
                    switch.refuse(
                        f"{name!r} is to become trainable, but no optimizer holds it",
                        "Give the optimizer the frozen parameters too.",
                    )


@torch.no_grad()
def _decay(group: dict[str, Any], decay: float) -> None:
    if "weight_decay" in group:
        group["weight_decay"] = decay
    elif decay:  # TensorFlow's optimizers have no such setting; this is what SGD does with it
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad = torch.add(decay * parameter, parameter.grad)
