"""The callback that every StepModule brings along, so that any Trainer can run and resume it."""

import math
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from torchport.data.arrays import ArrayInput
from torchport.data.sharding import loader_generators
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.checkpointing.spawn_state import hand_over_run
from torchport.runtime.distributed.collectives import connect_metrics, gather_objects, share_buffers
from torchport.runtime.progress import RunProgress
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.train_step import GradientRules, Stepper
from torchport.runtime.xla.devices import restore_gru
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.torch_utils.rng import (
    RandomState,
    derive_seed,
    get_rng_state,
    preserve_rng,
    seed_all,
    set_rng_state,
)

if TYPE_CHECKING:
    from torchport.runtime.module import StepModule


# What Lightning says of any StepModule, under any Trainer, and what does not apply to one.
_NOISE = [
    "You defined a `validation_step` but have no `val_dataloader`",
    "You're resuming from a checkpoint that ended before",
    "Using ModelCheckpoint with manual optimization",
]


class Bookkeeper(StepCallback):
    """Starts the stepper, and restores the random state and a stock Trainer's place in its data."""

    def __init__(self, module: "StepModule", trainer: Trainer) -> None:
        restore_gru()  # making any Trainer imports torch-xla, if it is installed
        self._module = module
        self._is_resuming = False
        self._woken: list[nn.Module] = []
        self._paused_random: RandomState | None = None
        self._epoch_start: tuple[int, RandomState, list[Any] | None] | None = None
        for message in _NOISE:
            warnings.filterwarnings("ignore", message)
        # Lightning refuses these under manual optimization, so the stepper takes them over.
        earlier = [c for c in lightning_internals.callbacks(trainer) if isinstance(c, Bookkeeper)]
        for bookkeeper in earlier:
            bookkeeper.give_back(trainer)
            lightning_internals.callbacks(trainer).remove(bookkeeper)
        algorithm = "value" if trainer.gradient_clip_algorithm == "value" else "norm"
        self.rules = GradientRules(
            trainer.accumulate_grad_batches, trainer.gradient_clip_val, algorithm
        )
        trainer.accumulate_grad_batches, trainer.gradient_clip_val = 1, None

    def give_back(self, trainer: Trainer) -> None:
        trainer.accumulate_grad_batches = self.rules.accumulate
        trainer.gradient_clip_val = self.rules.clip

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with lightning_internals.present_device(pl_module):
            self._module.ensure_built(partial(self._first_batch, trainer))
            if stage != "fit":  # which waits to see whether it resumes
                self._module.ensure_started(partial(self._first_batch, trainer))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._is_resuming = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        module.ensure_started(partial(self._first_batch, trainer))
        _check_optimizers(trainer, module)
        self._enter_training_mode()
        progress = module.run_progress
        lightning_internals.set_step(trainer, progress.step)
        _hold_masks(trainer, progress)
        last = module.last_step()
        if last is not None and progress.step >= last and last != trainer.max_steps:
            trainer.should_stop = True
        if self._is_resuming:  # Lightning opens the loader next, which draws its order
            self._restore(trainer, progress.epoch_random if progress.batches else progress.random)
        self._epoch_start = (progress.epoch, get_rng_state(module.device), None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, progress = self._module, self._module.run_progress
        loader = trainer.train_dataloader
        if isinstance(loader, ResumableLoader):
            self._epoch_start = None
            self._restore(trainer, progress.random)
        else:
            _warn_if_unsharded(trainer)
            if math.isfinite(batches := trainer.num_training_batches):
                module.steps_per_epoch = math.ceil(batches / self.rules.accumulate)
            progress.input_fingerprint = None
            if self._is_resuming:
                self._seek(trainer)
            else:
                progress.epoch, progress.batches = trainer.current_epoch, 0
                self._epoch_start = self._epoch_start and (progress.epoch, *self._epoch_start[1:])
        connect_metrics(trainer, [module])
        module.run_stepper = Stepper(module, trainer, self.rules)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_start is not None and self._epoch_start[0] != trainer.current_epoch:
            progress = self._module.run_progress
            progress.epoch, progress.batches = trainer.current_epoch, 0
            self._mark_epoch_start(trainer)

    def pause_random(self) -> None:
        """Keep validation's draws out of training, since a resumed run may not repeat them."""
        self._paused_random = get_rng_state(self._module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._paused_random is not None:
            set_rng_state(self._paused_random, pl_module.device)
            self._paused_random = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._module.run_stepper is not None
        self._module.run_stepper.check_losses()
        share_buffers(trainer, pl_module)
        self.record(trainer)
        self._module.run_stepper = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._module.run_stepper = None
        self._leave_training_mode()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.give_back(trainer)
        self._leave_training_mode()
        if stage == "fit":
            hand_over_run(trainer, self._module)

    def record(self, trainer: Trainer) -> None:
        """Bring the module's progress up to date, for a checkpoint. All ranks must call this."""
        progress = self._module.run_progress
        now = self._paused_random or get_rng_state(self._module.device)
        progress.random = gather_objects(trainer, now)
        if self._epoch_start is not None:
            _, random, states = self._epoch_start
            progress.epoch_random = gather_objects(trainer, random) if progress.batches else []
            progress.loader_states = states if progress.batches else _loader_states(trainer)
        for callback in lightning_internals.callbacks(trainer):
            if state := callback.state_dict():
                progress.callback_states[callback.state_key] = state

    def _enter_training_mode(self) -> None:
        """Undo an `eval()` of the whole network. One of a part is a choice, and stays."""
        for whole in (self._module, self._module.get_network()):
            if not whole.training:
                self._woken += [layer for layer in whole.modules() if not layer.training]
                whole.train()

    def _leave_training_mode(self) -> None:
        while self._woken:
            self._woken.pop().training = False

    def _first_batch(self, trainer: Trainer) -> Any:
        with preserve_rng(self._module.device):
            batch = lightning_internals.peek_batch(trainer)
            if batch is None:
                return None
            if self._module.dtype != torch.get_default_dtype():  # it is cast only after `setup`
                batch = trainer.precision_plugin.convert_input(batch)
            return lightning_internals.transfer_batch(self._module, batch)

    def _mark_epoch_start(self, trainer: Trainer) -> None:
        random = get_rng_state(self._module.device)
        self._epoch_start = (self._module.run_progress.epoch, random, _loader_states(trainer))

    def _seek(self, trainer: Trainer) -> None:
        progress = self._module.run_progress
        loaders = lightning_internals.train_loaders(trainer)
        if not all(hasattr(loader, "load_state_dict") for loader in loaders):
            reopen = progress.epoch > 0 or bool(progress.loader_states)
            if reopen:
                generators = [g for loader in loaders for g in loader_generators(loader)]
                for generator, state in zip(generators, progress.loader_states or [], strict=False):
                    generator.set_state(state)
                self._restore(
                    trainer, progress.epoch_random if progress.batches else progress.random
                )
                self._mark_epoch_start(trainer)
            batches = progress.batches // trainer.world_size
            lightning_internals.seek_train_loader(trainer, progress.epoch, batches, reopen=reopen)
        if progress.batches:
            self._restore(trainer, progress.random)

    def _restore(self, trainer: Trainer, states: list[RandomState]) -> None:
        progress = self._module.run_progress
        if len(states) == trainer.world_size:
            set_rng_state(states[trainer.global_rank], self._module.device)
        elif progress.seed is not None:  # a new run, or one whose number of ranks has changed
            seed_all(derive_seed(progress.seed, progress.step, trainer.global_rank, "model"))


def find_bookkeeper(trainer: Trainer) -> Bookkeeper | None:
    found = (c for c in lightning_internals.callbacks(trainer) if isinstance(c, Bookkeeper))
    return next(found, None)


def _check_optimizers(trainer: Trainer, module: "StepModule") -> None:
    if trainer.optimizers != list(module.named_optimizers.values()) or trainer.lr_scheduler_configs:
        raise ConfigError(
            f"{type(module).__name__} overrides configure_optimizers, whose optimizers and "
            "schedulers would never be stepped. Give the optimizer as the class takes it, or "
            "override create_optimizers; a learning_rate may be a function of the step."
        )


def _warn_if_unsharded(trainer: Trainer) -> None:
    has_arrays = any(isinstance(x, ArrayInput) for x in lightning_internals.train_loaders(trainer))
    if has_arrays and trainer.world_size > 1 and trainer.is_global_zero:
        warnings.warn(
            "A stock Trainer shards only DataLoaders, so every process trains on all of this "
            "array_input_fn. Use a DataLoader, or torchport.Estimator.",
            TorchportWarning,
            stacklevel=2,
        )


def _hold_masks(trainer: Trainer, progress: RunProgress) -> None:
    """Keep a pruned run pruned when it goes on without its recipe."""
    state = progress.callback_states.get("RecipeCallback")
    if not (state or (progress.tf_import or {}).get("masks")):
        return
    from torchport.recipes import RecipeCallback  # which is itself built on the runtime

    callbacks = lightning_internals.callbacks(trainer)
    if not any(isinstance(callback, RecipeCallback) for callback in callbacks):
        callbacks.append(RecipeCallback(None))
        if state:
            callbacks[-1].load_state_dict(state)


def _loader_states(trainer: Trainer) -> list[Any]:
    loaders = lightning_internals.train_loaders(trainer)
    return [g.get_state() for loader in loaders for g in loader_generators(loader)]
