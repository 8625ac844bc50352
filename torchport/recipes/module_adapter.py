"""What the callback needs from a module: a StepModule knows it, and for any other it is derived."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from itertools import pairwise
from typing import Any, Self

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import Optimizer

from torchport.runtime import StepModule, lightning_internals
from torchport.runtime.callbacks.base import find_callback
from torchport_compat.errors import ConfigError
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.quantization import Quantization

_SHARDING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)


@dataclass(frozen=True)
class RecipeClock:
    """Turns the run's steps into the recipe's, of which each epoch has `steps_per_epoch`.

    The two differ only under a GradientAccumulationScheduler, whose epochs have different numbers
    of steps. The recipe then counts batches.

    Attributes:
        accumulation: From the first epoch of each stage to its batches per step.
    """

    steps_per_epoch: int
    accumulation: Mapping[int, int] | None = None

    @classmethod
    def measure(cls, trainer: Trainer, module: LightningModule) -> Self:
        """Go by the length of this process's share of the data."""
        if isinstance(module, StepModule):
            steps = module.steps_per_epoch
        elif math.isfinite(batches := trainer.num_training_batches):
            steps = max(1, math.ceil(batches / trainer.accumulate_grad_batches))
        else:
            steps = None
        if not steps:
            raise ConfigError(
                "The recipe counts in epochs, but the input has no length. Give steps_per_epoch."
            )
        scheduler = find_callback(trainer, GradientAccumulationScheduler)
        return cls(steps, scheduler.scheduling if scheduler else None)

    def at(self, step: int) -> int:
        """The recipe's step once the run has taken `step`."""
        if self.accumulation is None:
            return step
        for first, following in pairwise([*sorted(self.accumulation), math.inf]):
            batches = self.accumulation[int(first)]
            steps = math.ceil(self.steps_per_epoch / batches)
            if step < (following - first) * steps:
                break
            step -= int(following - first) * steps
        return (int(first) + step // steps) * self.steps_per_epoch + step % steps * batches


def rate_factors(trainer: Trainer, module: LightningModule) -> dict[Optimizer, float]:
    """Every optimizer, and the multiple of the recipe's rate that it takes."""
    factors = dict.fromkeys(trainer.optimizers, 1.0)
    if isinstance(module, StepModule):
        factors |= {module.named_optimizers[n]: f for n, f in module.rate_factors().items()}
    return factors


def has_scheduler(trainer: Trainer) -> bool:
    """Whether a scheduler sets the rate, or will once weight averaging starts."""
    return bool(trainer.lr_scheduler_configs or find_callback(trainer, StochasticWeightAveraging))


def check_parameters(trainer: Trainer, parameters: dict[str, nn.Parameter]) -> None:
    """Raise unless every process holds the whole of each of `parameters`."""
    if parameters and isinstance(trainer.strategy, _SHARDING):
        raise ConfigError(
            f"Pruning ranks whole tensors, and {type(trainer.strategy).__name__} shards them. "
            "Use DDP or a single device."
        )
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"{name!r} has no shape yet. Run a batch through the model first.")


def check_quantization(trainer: Trainer, recipe: Recipe) -> None:
    """Refuse the features that replace or copy layers, and would leave their quantizers behind."""
    for modifier in recipe.of_type(Quantization):
        if isinstance(trainer.strategy, _SHARDING):
            modifier.refuse(
                f"quantization needs whole tensors, and {type(trainer.strategy).__name__} shards "
                "them",
                "Use DDP or a single device.",
            )
        if lightning_internals.replaces_batch_norms(trainer):
            modifier.refuse(
                "sync_batchnorm=True replaces the batch norms that quantization fuses",
                "Use torchport.nn.synchronize_batch_norm instead.",
            )
        for kind in (StochasticWeightAveraging, WeightAveraging):
            if find_callback(trainer, kind):
                modifier.refuse(
                    f"{kind.__name__} would average the weights separately from their observed "
                    "ranges",
                    "Average in a separate run, and quantize its result.",
                )


def wrap_training_step(
    module: LightningModule, around: Callable[[Callable[[], Any]], Any], undo: ExitStack
) -> None:
    """Have `around` make the module's training steps, until `undo` closes.

    Lightning gives a callback no other way to change a loss.
    """
    step = module.training_step

    @wraps(step)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(partial(step, *args, **kwargs))

    undo.enter_context(replacing_attributes(module, training_step=wrapped))


@contextmanager
def replacing_attributes(module: nn.Module, **replacements: Any) -> Iterator[None]:
    """Shadow some of one module's methods."""
    attributes = vars(module)
    own = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(own)
