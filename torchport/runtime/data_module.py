"""Training an Engine on a LightningDataModule, whose hooks Lightning then calls."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from torchport.data.batches import copy_arrays
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.summaries import write_summaries
from torchport.runtime.evaluation import numbers_in
from torchport.runtime.module import StepModule
from torchport.runtime.resumable_loader import ResumableLoader
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import preserve_rng


def defines(hook: str, *owners: LightningModule | LightningDataModule | None) -> bool:
    """Whether any of the owners overrides this hook of Lightning's."""
    return any(is_overridden(hook, owner) for owner in owners)


@contextmanager
def replaced_hook(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Have Lightning call `hook` in place of one object's method."""
    before = {key: value for key, value in vars(owner).items() if key == name}
    vars(owner)[name] = hook
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(before)


class DataModuleInput:
    """A DataModule's training loader as an `input_fn`. Its state is restored first."""

    def __init__(self, data: LightningDataModule, module: StepModule) -> None:
        self.data, self._module = data, module
        self._train_dataloader = data.train_dataloader
        self._state = _DataModuleState(data)
        self._is_restored = False

    def __call__(self) -> Any:
        state = self._module.run_progress.callback_states.get(self._state.state_key)
        if state and not self._is_restored:
            self.data.load_state_dict(state)
        self._is_restored = True
        return self._train_dataloader()

    def callbacks(self, given: list[Callback]) -> list[Callback]:
        """What the run needs besides `given`. With none of these, steps may share an iteration."""
        needed: list[Callback] = []
        if lightning_internals.has_batch_hooks(self.data) or defines("state_dict", self.data):
            needed.append(self._state)
        has_schedule = any(isinstance(each, ValidationSchedule) for each in given)
        if defines("val_dataloader", self.data, self._module) and not has_schedule:
            needed.append(ValidationSchedule())
        return needed

    def transferred(self, batch: Any) -> Any:
        """A batch as training will see it, for building the module."""
        with preserve_rng(self._module.device):
            return lightning_internals.transfer_example(self._module, copy_arrays(batch))

    def fit(self, trainer: Trainer, loader: ResumableLoader) -> None:
        """Train on `loader`. A Trainer takes none beside a DataModule, so that must give it."""
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            raise ConfigError(
                "An Engine makes the training loader once, so reload_dataloaders_every_n_epochs "
                "would have no effect. Give the loader or its dataset a set_epoch method."
            )
        with replaced_hook(self.data, "train_dataloader", lambda: loader):
            trainer.fit(self._module, datamodule=self.data)


class ValidationSchedule(Callback):
    """Starts Lightning's validation by the position in the epoch, and writes the results.

    Lightning counts batches from where the call began, and so would miss a resumed epoch's end.

    Args:
        limit: The Trainer's `limit_val_batches`, for training alone.

    Attributes:
        last_results: The numbers of the last validation, which followed `last_step`.
    """

    def __init__(self, limit: int | float | None = None) -> None:
        self.last_step = 0
        self.last_results: dict[str, float] = {}
        self._limit = limit
        self._interval: float = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._limit is not None:
            trainer.limit_val_batches = self._limit

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._interval = trainer.val_check_batch or 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        loader = cast(ResumableLoader, trainer.train_dataloader)
        if not (self._interval and loader.shard and loader.input):  # it goes by the clock
            return
        done = math.ceil(loader.shard.taken / (loader.input.world * loader.input.devices))
        if trainer.check_val_every_n_epoch is None:  # the interval runs on across epochs
            if loader.input.length is None:
                return
            done += trainer.current_epoch * len(loader)
        is_whole_epoch = (
            isinstance(trainer.val_check_interval, float) and trainer.val_check_interval == 1
        )
        is_due = loader.is_at_end if is_whole_epoch else done % self._interval == 0
        trainer.val_check_batch = 1 if is_due else sys.maxsize

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        results = cast(StepModule, pl_module).last_evaluation
        self.last_step, self.last_results = pl_module.global_step, numbers_in(results)
        write_summaries(trainer, results, self.last_step, "eval")


class _DataModuleState(Callback):
    """Carries the DataModule's state in the run's checkpoints."""

    state_key = "DataModule"

    def __init__(self, data: LightningDataModule) -> None:
        self._data = data

    def state_dict(self) -> dict[str, Any]:
        return self._data.state_dict()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if state := self.state_dict():  # where a stock Trainer looks for it
            checkpoint[type(self._data).__qualname__] = state
