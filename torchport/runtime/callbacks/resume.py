"""The callback that lets a run resume exactly, under any Trainer."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from torchport.data.sharding import loader_generators
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback, find_callback
from torchport.runtime.checkpointing.spawn_state import hand_over_run
from torchport.runtime.distributed.collectives import gather_objects, share_buffers
from torchport.runtime.logic import StepLogic
from torchport.runtime.resumable_loader import ResumableLoader
from torchport_compat.torch_utils.rng import (
    RandomState,
    derive_seed,
    get_rng_state,
    seed_all,
    set_rng_state,
)


class Resume(StepCallback):
    """Records and restores the random state, and a stock Trainer's position in its data.

    It follows the user's callbacks, so that what they draw as training starts does not count.
    """

    def __init__(self, module: StepLogic) -> None:
        self._module = module
        self._is_resuming = self._is_opened_early = self._is_in_mid_epoch = False
        self._paused_rng: RandomState | None = None
        self._epoch_start: tuple[int, RandomState, list[Any] | None] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._epoch_start = (0, get_rng_state(pl_module.device), None)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._is_resuming = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self._module.run_progress
        if state := progress.precision_states.get(type(trainer.precision_plugin).__qualname__):
            trainer.precision_plugin.load_state_dict(state)
        if self._is_resuming:  # Lightning opens the loader next, which draws its order
            self._restore(trainer, progress.epoch_random if progress.batches else progress.random)
        # `estimated_stepping_batches` opens it sooner, in `configure_optimizers`.
        self._is_opened_early = bool(lightning_internals.train_loaders(trainer))
        assert self._epoch_start is not None
        random = self._epoch_start[1] if self._is_opened_early else get_rng_state(pl_module.device)
        self._epoch_start = (progress.epoch, random, None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        progress = self._module.run_progress
        if isinstance(trainer.train_dataloader, ResumableLoader):
            self._epoch_start = None
            self._restore(trainer, progress.random)
            return
        progress.input_fingerprint = None
        if self._is_resuming:
            self._seek(trainer)
            self._is_in_mid_epoch = progress.batches > 0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_start is not None and self._epoch_start[0] != trainer.current_epoch:
            progress = self._module.run_progress
            progress.epoch, progress.batches = trainer.current_epoch, 0
            self._mark_epoch_start(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_in_mid_epoch:  # for which Lightning does not call `on_train_epoch_start`
            self._is_in_mid_epoch = False
            if scheduler := find_callback(trainer, GradientAccumulationScheduler):
                scheduler.on_train_epoch_start(trainer)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._paused_rng = None
        # Lightning announces a validation to the module only between steps.
        if lightning_internals.is_accumulating(trainer) and trainer.num_val_batches:
            self.pause_rng()

    def pause_rng(self) -> None:
        """Have the random state restored after validation, which a resumed run may not repeat."""
        self._paused_rng = get_rng_state(self._module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._paused_rng is not None:
            set_rng_state(self._paused_rng, pl_module.device)
            self._paused_rng = None

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        share_buffers(trainer, pl_module)
        self.record(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            hand_over_run(trainer, self._module)

    def record(self, trainer: Trainer) -> None:
        """Bring the module's progress up to date, for a checkpoint. All ranks must call this."""
        progress = self._module.run_progress
        now = self._paused_rng or get_rng_state(self._module.device)
        progress.random = gather_objects(trainer, now)
        if self._epoch_start is not None:
            _, random, states = self._epoch_start
            progress.epoch_random = gather_objects(trainer, random) if progress.batches else []
            progress.loader_states = states if progress.batches else _loader_states(trainer)
        if state := trainer.precision_plugin.state_dict():
            progress.precision_states[type(trainer.precision_plugin).__qualname__] = state
        for callback in lightning_internals.callbacks(trainer):
            if state := callback.state_dict():
                progress.callback_states[callback.state_key] = state

    def _mark_epoch_start(self, trainer: Trainer) -> None:
        random = get_rng_state(self._module.device)
        self._epoch_start = (self._module.run_progress.epoch, random, _loader_states(trainer))

    def _seek(self, trainer: Trainer) -> None:
        progress = self._module.run_progress
        loaders = lightning_internals.train_loaders(trainer)
        if not all(hasattr(loader, "load_state_dict") for loader in loaders):
            reopen = progress.epoch > 0 or bool(progress.loader_states) or self._is_opened_early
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
            seed_all(
                derive_seed(progress.seed, progress.step, trainer.global_rank, "model"),
                self._module.device,
            )


def _loader_states(trainer: Trainer) -> list[Any]:
    loaders = lightning_internals.train_loaders(trainer)
    return [g.get_state() for loader in loaders for g in loader_generators(loader)]
