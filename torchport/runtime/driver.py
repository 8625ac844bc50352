"""The callback through which any Trainer builds, checks and steps a StepModule."""

import math
import warnings
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchport.data.arrays import ArrayInput
from torchport.optim import LookupGradients
from torchport.runtime import lightning_internals, refusals
from torchport.runtime.callbacks.base import StepCallback, sort_callbacks
from torchport.runtime.callbacks.masks import keep_masks
from torchport.runtime.callbacks.resume import Resume
from torchport.runtime.distributed.agreement import check_same_start
from torchport.runtime.distributed.collectives import connect_metrics
from torchport.runtime.fit_state import FitState
from torchport.runtime.logic import StepLogic
from torchport.runtime.own_optimizers import adopt_optimizers
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.steps.base import TrainStep, set_rates
from torchport.runtime.steps.reducer import Reducer
from torchport.runtime.steps.routes import choose_step
from torchport.runtime.xla.devices import restore_gru
from torchport_compat.errors import TorchportWarning
from torchport_compat.torch_utils.precision import full_precision
from torchport_compat.torch_utils.rng import preserve_rng

# What Lightning says of any StepModule, under any Trainer, and what does not apply to one.
_NOISE = [
    "You defined a `validation_step` but have no `val_dataloader`",
    "You're resuming from a checkpoint that ended before",
    "Using ModelCheckpoint with manual optimization",
    "Total length of `list` across ranks is zero",  # a module that has nothing to validate on
]


class StepDriver(StepCallback):
    """Runs ahead of the user's callbacks, so that they see a built module and complete steps.

    Attributes:
        awaits_setup: Whether Lightning has yet to finish its checks and call `setup`.
        first_parameters: The module's parameters by name, before `configure_model`.
    """

    _order = -2

    def __init__(self, module: StepLogic, trainer: Trainer) -> None:
        restore_gru()  # making any Trainer imports torch-xla, if it is installed
        self.awaits_setup = True
        self.first_parameters: dict[str, nn.Parameter] = {}
        self._module, self._trainer = module, trainer
        self._step: TrainStep | None = None
        self._reducer: Reducer | None = None
        self._is_resuming = False
        self._lookups_step = 0
        self._undo = ExitStack()
        for message in _NOISE:
            _ignore_warning(message, self._undo)
        # Lightning would put it after the user's callbacks if `configure_callbacks` returned it.
        others = [
            c
            for c in lightning_internals.callbacks(trainer)
            if not isinstance(c, StepDriver | Resume)
        ]
        sort_callbacks(trainer, [self, *others])

    def serves(self, trainer: Trainer | None) -> bool:
        return trainer is self._trainer

    def train_on(self, batch: Any) -> Tensor | None:
        """The result of `training_step`."""
        if self._step is not None:
            return self._step.run(batch)
        # The Tuner has put the callbacks aside, and wants a plain module at rates of its own.
        return next(iter(self._module.compute_losses(batch).values()), None)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.awaits_setup, module = False, self._module
        sort_callbacks(trainer)
        refusals.check_strategy(module, trainer)
        if trainer.precision == "32-true":
            self._undo.enter_context(full_precision(trainer.strategy.root_device))
        with lightning_internals.present_device(module):
            module.ensure_built(partial(self._first_batch, trainer))
            if stage != "fit":  # which waits to see whether it resumes
                module.ensure_started(partial(self._first_batch, trainer))
        self.first_parameters = dict(module.named_parameters(remove_duplicate=False))

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._is_resuming = True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        module.ensure_started(partial(self._first_batch, trainer))
        if not module.engine_settings:  # an Engine has checked by now
            check_same_start(trainer, module.run_progress)
        adopt_optimizers(module, trainer, is_resuming=self._is_resuming)
        refusals.check_features(module, trainer)
        self._enter_training_mode()
        if not (self._is_resuming or module.engine_settings):
            module.run_progress.epoch, module.run_progress.batches = trainer.current_epoch, 0
            _extend_reached_limit(trainer, module)
        is_tuning = refusals.is_tuning(trainer)  # the Tuner counts its trials from 0
        lightning_internals.set_step(trainer, 0 if is_tuning else module.global_step)
        keep_masks(trainer, module)
        last = module.last_step()
        if last is not None and module.global_step >= last and last != trainer.max_steps:
            trainer.should_stop = True
        ddp = trainer.strategy.model
        if isinstance(ddp, DistributedDataParallel) and module.automatic_optimization:
            self._reducer = Reducer(ddp, trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        if not isinstance(trainer.train_dataloader, ResumableLoader):
            _warn_if_unsharded(trainer)
            if math.isfinite(batches := trainer.num_training_batches):
                module.steps_per_epoch = math.ceil(batches / trainer.accumulate_grad_batches)
        connect_metrics(trainer, [module])
        lightning_internals.set_step(trainer, module.global_step)
        if not module.tolerates_nan:
            module.divergence.start(module, trainer.optimizers)
        module.fit_state = FitState(is_running=True)
        self._undo.callback(module.fit_state.heap.release)
        self._follow_lookups(trainer)
        self._step = choose_step(module, trainer, self._reducer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._module.fit_state.logs_to_lightning:  # so that monitors show the rate in force
            set_rates(self._module, self._module.global_step)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.on_train_epoch_start(trainer, pl_module)
        assert self._step is not None
        self._step.before_batch()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._step is not None
        self._step.after_backward()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        assert self._step is not None
        self._step.after_batch()
        lookups, step = self._module.fit_state.lookups, self._module.global_step
        if lookups is not None and step != self._lookups_step:
            lookups.clear()  # a clipping hook of the user's own leaves them behind
            self._lookups_step = step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self._module
        module.fit_state.check_losses()
        module.divergence.check(module, trainer.optimizers, module.global_step)
        module.divergence.finish()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._module.fit_state = FitState()
        self._step = self._reducer = None
        self.awaits_setup, self.first_parameters = False, {}
        self._undo.close()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self.teardown()
        lightning_internals.unpatch_loaders()

    def _follow_lookups(self, trainer: Trainer) -> None:
        """Clipping needs each lookup's gradient. XLA's replicas could not share them."""
        module = self._module
        if trainer.gradient_clip_val and module.device.type != "xla":
            # A subclass with a `forward` of its own may return more than the rows.
            tables: list[Any] = [
                layer for layer in module.modules() if type(layer).forward is nn.Embedding.forward
            ]
            if tables:
                module.fit_state.lookups = LookupGradients(*tables)
                self._lookups_step = module.global_step
                self._undo.callback(module.fit_state.lookups.remove)

    def _enter_training_mode(self) -> None:
        """Undo an `eval()` of the whole network. One of a part is a choice, and stays."""
        for whole in (self._module, self._module.get_network()):
            if not whole.training:
                for layer in whole.modules():
                    self._undo.callback(setattr, layer, "training", layer.training)
                whole.train()

    def _first_batch(self, trainer: Trainer) -> Any:
        with preserve_rng(self._module.device):
            batch = lightning_internals.peek_batch(trainer)
            if batch is None:
                return None
            if self._module.dtype != torch.get_default_dtype():  # it is cast only after `setup`
                batch = trainer.precision_plugin.convert_input(batch)
            return lightning_internals.transfer_example(self._module, batch)


def _ignore_warning(message: str, undo: ExitStack) -> None:
    """Add a filter until `undo` closes. `catch_warnings` would also drop what others add."""
    before = list(warnings.filters)
    warnings.filterwarnings("ignore", message)
    filters: Any = warnings.filters
    if (added := filters[0]) not in before:
        undo.callback(lambda: added in filters and filters.remove(added))


def _extend_reached_limit(trainer: Trainer, module: StepLogic) -> None:
    """A new Trainer that would take no step is meant to fine-tune, as it would any module."""
    step, limit = module.global_step, trainer.max_steps
    if trainer.global_step == 0 and 0 < limit <= step:
        lightning_internals.set_limits(trainer, step + limit, trainer.max_epochs)
        warnings.warn(
            f"The module is at step {step} already, so max_steps={limit} is taken as {limit} more "
            f"steps. Otherwise max_steps is the step to stop at: give max_steps={step + limit}, "
            "or set module.global_step = 0 to count from zero.",
            TorchportWarning,
            stacklevel=2,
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
