"""Lightning's features that a module cannot honour, refused by name before the first step."""

import math

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from torchport.runtime import lightning_internals
from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.steps.base import set_rates
from torchport.runtime.steps.routes import AUTOMATIC_HOOKS
from torchport_compat.errors import ConfigError

_LEAST_FLOAT16 = 2**-24
_OWN_RATE = "Give the learning rate as the class takes it; it may be a function of the step."
_REMEDIES_BY_HAND = {
    StochasticWeightAveraging: "Use WeightAveraging or EMAWeightAveraging.",
    GradientAccumulationScheduler: "Give a constant accumulate_grad_batches.",
    LearningRateFinder: "Choose the rate by hand, without the Tuner.",
    BatchSizeFinder: "Choose the batch size by hand, without the Tuner.",
}


def check_strategy(module: StepLogic, trainer: Trainer) -> None:
    """Raise if the module cannot run under the Trainer's strategy."""
    name = type(trainer.strategy).__name__
    if isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
        raise ConfigError(
            f"{name} is not supported. To shard a module, use ModelParallelStrategy, and call "
            "fully_shard in configure_model."
        )
    if isinstance(trainer.strategy, ModelParallelStrategy) and module.engine_settings:
        raise ConfigError(f"A model directory cannot hold {name}'s shards. Use a stock Trainer.")


def check_features(module: StepLogic, trainer: Trainer) -> None:
    """Raise for a callback, scheduler or hook that would have no effect, or a wrong one."""
    callbacks = lightning_internals.callbacks(trainer)
    if not module.automatic_optimization:
        _check_manual(module, trainer)
    if module.engine_settings and is_tuning(trainer):
        raise ConfigError("The Tuner's callbacks rerun the input. Use them with a stock Trainer.")
    _check_epsilon(trainer)
    setters: list[object] = [config.scheduler for config in trainer.lr_scheduler_configs]
    setters += [c for c in callbacks if isinstance(c, StochasticWeightAveraging)]
    if setters and _sets_own_rate(module):
        raise ConfigError(
            f"{type(setters[0]).__name__} would have no effect, because the learning rate of "
            f"{type(module).__name__} is a function of the step. Give a constant rate."
        )


def is_tuning(trainer: Trainer) -> bool:
    """Whether the Tuner will run trials as this `fit` starts."""
    tuners = (LearningRateFinder, BatchSizeFinder)
    return any(isinstance(callback, tuners) for callback in lightning_internals.callbacks(trainer))


def _check_manual(module: StepLogic, trainer: Trainer) -> None:
    found = [(type(c.scheduler).__name__, _OWN_RATE) for c in trainer.lr_scheduler_configs]
    found += [
        (kind.__name__, remedy)
        for kind, remedy in _REMEDIES_BY_HAND.items()
        if any(isinstance(callback, kind) for callback in lightning_internals.callbacks(trainer))
    ]
    found += [
        (f"Overriding {hook}", "Override on_before_optimizer_step or on_after_backward.")
        for hook in AUTOMATIC_HOOKS
        if overrides(module, hook)
    ]
    if isinstance(trainer.strategy, ModelParallelStrategy):
        found.append(("ModelParallelStrategy", "Use DDP."))
    for feature, remedy in found:
        raise ConfigError(
            f"{feature} needs Lightning's automatic optimization, and {type(module).__name__} "
            f"steps its optimizers itself, as several losses or turns require. {remedy}"
        )


def _check_epsilon(trainer: Trainer) -> None:
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            epsilon = group.get("epsilon", group.get("eps"))
            is_tiny = isinstance(epsilon, float) and 0 < epsilon < _LEAST_FLOAT16
            if is_tiny and any(p.dtype == torch.float16 for p in group["params"]):
                raise ConfigError(
                    f"The epsilon of {type(optimizer).__name__}, {epsilon:g}, is 0 in float16, so "
                    'updates would be NaN. Use precision="16-mixed" or "bf16-true", or an epsilon '
                    "of about 1e-4."
                )


def _sets_own_rate(module: StepLogic) -> bool:
    """Whether the module, or a schedule inside an optimizer, overwrites the rate at each step."""
    groups = [g for optimizer in module.named_optimizers.values() for g in optimizer.param_groups]
    rates = [group["lr"] for group in groups]
    for group in groups:
        group["lr"] = math.nan
    set_rates(module, module.global_step)
    is_overwritten = any(not math.isnan(group["lr"]) for group in groups)
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    return is_overwritten
