"""One call of `Engine.train` in this process: restore, open the input, set the end, and fit."""

import math
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer

from torchport.data.sharding import InputFn
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.defaults import (
    AtSetup,
    add_monitors,
    has_end,
)
from torchport.runtime.checkpointing.model_dir import ModelDir
from torchport.runtime.config import RunConfig
from torchport.runtime.data_module import DataModuleInput, replaced_hook
from torchport.runtime.distributed.agreement import check_same_start
from torchport.runtime.distributed.collectives import gather_objects, has_xla_ranks
from torchport.runtime.logic import overrides
from torchport.runtime.module import StepModule
from torchport.runtime.resumable_loader import ResumableInput, ResumableLoader
from torchport.runtime.trainer_factory import (
    compiled,
    running_trainer,
    widen,
)
from torchport.runtime.xla.joining import count_joined
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.signals import sparing_workers


def run_training(
    module: StepModule,
    files: ModelDir,
    config: RunConfig,
    input_fn: InputFn | LightningDataModule,
    hooks: list[Callback],
    *,
    steps: int | None,
    max_steps: int | None,
    epochs: int | None,
) -> bool:
    """Train until the first limit is met. Returns whether a hook or a recipe asked to stop."""
    loader = ResumableLoader()
    source = (
        DataModuleInput(input_fn, module) if isinstance(input_fn, LightningDataModule) else input_fn
    )
    if isinstance(source, DataModuleInput):
        hooks = [*hooks, *source.callbacks(hooks)]

    def prepare(trainer: Trainer) -> dict[str, Any] | None:
        if trainer.is_global_zero:
            files.lock.acquire()
        if overrides(module, "setup"):  # Lightning's call comes too late for its data or layers
            module.setup("fit")
            undo.enter_context(replaced_hook(module, "setup", lambda stage: None))
        training_input, checkpoint = _restore_and_open(module, files, config, trainer, source)
        loader.start(training_input, trainer)
        last = max_steps if steps is None else module.global_step + steps
        last = min((n for n in (last, module.last_step()) if n is not None), default=None)
        epochs_left = 1 if last is None and epochs is None and not has_end(trainer) else epochs
        lightning_internals.set_epoch(trainer, module.run_progress.epoch)
        lightning_internals.set_limits(
            trainer, last, epochs_left and module.run_progress.epoch + epochs_left
        )
        return checkpoint

    callbacks = [AtSetup(prepare), *hooks]
    module.engine_settings = (files.folder, config)
    try:
        with (
            files.lock,
            ExitStack() as undo,
            running_trainer(config, callbacks, files.folder) as trainer,
            sparing_workers(),
            compiled(module.get_network(), module, config),
        ):
            if isinstance(source, DataModuleInput):
                source.fit(trainer, loader)
            else:
                trainer.fit(module, loader)
    except BaseException:
        files.distrust_module()  # it may have stopped within a step
        raise
    finally:
        module.engine_settings = None
    if overrides(module, "configure_optimizers"):  # which the next call runs anew
        progress, schedulers = module.run_progress, trainer.lr_scheduler_configs
        progress.optimizer_states = [each.state_dict() for each in trainer.optimizers]
        progress.scheduler_states = [each.scheduler.state_dict() for each in schedulers]
    files.trust_module()
    loader.finish()
    return trainer.should_stop


def _restore_and_open(
    module: StepModule, files: ModelDir, config: RunConfig, trainer: Trainer, input_fn: InputFn
) -> tuple[ResumableInput, dict[str, Any] | None]:
    """Restore and open the input. This runs on every rank, once they have all started."""
    files.folder = trainer.strategy.broadcast(files.folder)
    seed = config.seed if config.seed is not None else int(torch.randint(2**31, ()))
    seed = trainer.strategy.broadcast(seed)
    opened: list[ResumableInput] = []

    def open_input() -> ResumableInput:
        progress = module.run_progress
        if not opened:
            progress.seed = seed if progress.seed is None else progress.seed
            if not config.resume_input:
                progress.rewind()
            position = (trainer.global_rank, trainer.world_size, count_joined(trainer))
            opened.append(ResumableInput.resume(input_fn, progress, *position))
        return opened[0]

    def peek() -> Any:
        batch = open_input().peek().batch
        return input_fn.transferred(batch) if isinstance(input_fn, DataModuleInput) else batch

    checkpoint = files.restore(widen(module, config, peek))
    has_slots = module.global_step and not overrides(module, "configure_optimizers")
    optimizers = module.named_optimizers.values() if has_slots else ()
    check_same_start(trainer, module.run_progress, optimizers)
    rounds = open_input().rounds_per_epoch()
    module.steps_per_epoch = rounds and math.ceil(rounds / config.accumulate_grad_batches)
    _warn_if_inputs_differ(trainer, module.run_progress.input_fingerprint)
    if config.sync_batchnorm:
        from torchport.nn import synchronize_batch_norm

        synchronize_batch_norm(module)
    add_monitors(trainer, config, files.folder)
    return open_input(), checkpoint


def step_limits(steps: int | None, max_steps: int | None) -> tuple[int | None, int | None]:
    """The two limits as whole numbers, of which a call may have one."""
    if steps is not None and max_steps is not None:
        raise ConfigError("Give steps or max_steps, not both.")
    return optional_count("steps", steps), optional_count("max_steps", max_steps, 0)


def _warn_if_inputs_differ(trainer: Trainer, fingerprint: int | None) -> None:
    if not has_xla_ranks(trainer) and len(set(gather_objects(trainer, fingerprint))) > 1:
        warnings.warn(
            "The processes' inputs begin differently. Each keeps only its own shard of the "
            "batches, so an input that shards itself, or shuffles with an unseeded generator of "
            "its own, loses examples. Give every process the same input.",
            TorchportWarning,
            stacklevel=2,
        )
