"""What the callback needs from a module: a StepModule knows it, and for any other it is derived."""

import math

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.optim import Optimizer

from torchport.runtime import StepModule
from torchport.runtime.callbacks.resume import find_bookkeeper
from torchport.runtime.resumable_loader import ResumableLoader
from torchport_compat.errors import ConfigError


def network_of(module: nn.Module) -> nn.Module:
    """The module in which a recipe names its parameters."""
    return module.get_network() if isinstance(module, StepModule) else module


def find_steps_per_epoch(trainer: Trainer, module: LightningModule) -> int:
    """Steps in one pass over this process's share of the data, with accumulation counted in."""
    # An Engine's loader has no true length. Under a stock Trainer the module has yet to learn it.
    is_measured = not isinstance(trainer.train_dataloader, ResumableLoader)
    if is_measured and math.isfinite(batches := trainer.num_training_batches):
        bookkeeper = find_bookkeeper(trainer)
        accumulate = bookkeeper.rules.accumulate if bookkeeper else trainer.accumulate_grad_batches
        return max(1, math.ceil(batches / accumulate))
    if isinstance(module, StepModule) and module.steps_per_epoch:
        return module.steps_per_epoch
    raise ConfigError(
        "The recipe counts in epochs, but the input has no length. Give steps_per_epoch."
    )


def rate_factors(trainer: Trainer, module: LightningModule) -> dict[Optimizer, float]:
    """Every optimizer, and the multiple of the recipe's rate that it takes."""
    factors = dict.fromkeys(trainer.optimizers, 1.0)
    if isinstance(module, StepModule):
        factors |= {module.named_optimizers[n]: f for n, f in module.rate_factors().items()}
    return factors


def steps_by_itself(module: LightningModule) -> bool:
    """Whether the module may step an optimizer without Lightning's knowing."""
    return not (module.automatic_optimization or isinstance(module, StepModule))


def trainer_steps(trainer: Trainer, module: LightningModule) -> int:
    """Update turns so far. Lightning's own count goes up once for each optimizer."""
    if module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.total_batch_idx + 1


def logs_to_lightning(module: LightningModule) -> bool:
    """Whether scalars go to the Trainer's loggers. An Engine asks for summaries instead."""
    if not isinstance(module, StepModule):
        return True
    return module.run_stepper is not None and module.run_stepper.logs_to_lightning


def is_log_step(trainer: Trainer, step: int) -> bool:
    """Whether `step` is the last one, or a multiple of the Trainer's logging interval."""
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return trainer.should_stop or (interval > 0 and step % interval == 0)


def check_parameters(trainer: Trainer, parameters: dict[str, nn.Parameter]) -> None:
    """Raise unless every process holds the whole of each of `parameters`."""
    if parameters and isinstance(
        trainer.strategy, DeepSpeedStrategy | FSDPStrategy | ModelParallelStrategy
    ):
        raise ConfigError(
            f"Pruning ranks whole tensors, and {type(trainer.strategy).__name__} shards them. "
            "Use DDP or a single device."
        )
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise ConfigError(f"{name!r} has no shape yet. Run a batch through the model first.")
