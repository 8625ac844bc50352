"""The callbacks of an Engine's call: the user's hooks, and those that the runtime adds."""

import copy
import signal
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.callbacks.checkpointer import Checkpointer
from torchport.runtime.callbacks.progress_bar import StepBar
from torchport.runtime.callbacks.resume import Resume
from torchport.runtime.callbacks.summaries import Summaries
from torchport.runtime.checkpointing.files import PREFIX
from torchport.runtime.config import RunConfig
from torchport.runtime.logic import StepLogic
from torchport.runtime.progress import RunProgress
from torchport_compat.errors import ConfigError

_DEFAULT_CHECKPOINT_SECS = 600


class AtSetup(StepCallback):
    """Runs `prepare` on every rank, once they have all started.

    It returns the checkpoint that it read, if any, for the callbacks once they too are set up.
    """

    _order = -3

    def __init__(self, prepare: Callable[[Trainer], dict[str, Any] | None]) -> None:
        self._prepare = prepare
        self._checkpoint: dict[str, Any] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with lightning_internals.present_device(pl_module):
            self._checkpoint = self._prepare(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        _restore_callbacks(trainer, cast(StepLogic, pl_module).run_progress, checkpoint)


class KeepSigterm(Callback):
    """Gives SIGTERM back to the process's own handler. Lightning's ignores it while evaluating."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)


def as_callbacks(hooks: Iterable[Callback] | Callback | None) -> list[Callback]:
    """A list from one hook, several or None."""
    callbacks = list(hooks) if isinstance(hooks, Iterable) else [hooks] if hooks else []
    for hook in callbacks:
        if not isinstance(hook, Callback):
            hint = " To limit the steps, pass steps=." * isinstance(hook, int)
            raise ConfigError(f"Hooks must be instances of lightning.Callback, not {hook!r}.{hint}")
    return callbacks


def has_end(trainer: Trainer) -> bool:
    """Whether a recipe says where the run ends."""
    recipes = (getattr(c, "recipe", None) for c in lightning_internals.callbacks(trainer))
    return any(getattr(recipe, "end_epoch", None) is not None for recipe in recipes)


def _restore_callbacks(
    trainer: Trainer, progress: RunProgress, checkpoint: dict[str, Any] | None
) -> None:
    """Give each callback the state that one of its kind last had in this run."""
    precision = trainer.precision_plugin
    if checkpoint and (state := checkpoint.get(type(precision).__qualname__)):
        precision.load_state_dict(state)
    for callback in lightning_internals.callbacks(trainer):
        if checkpoint and not isinstance(callback, Resume):
            callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        if state := progress.callback_states.get(callback.state_key):
            callback.load_state_dict(copy.deepcopy(state))


def add_monitors(trainer: Trainer, config: RunConfig, model_dir: Path | None) -> None:
    """Add ours after the module's and the user's, unless they have brought their own."""
    callbacks = lightning_internals.callbacks(trainer)
    if not any(isinstance(callback, Summaries) for callback in callbacks):
        callbacks.append(
            Summaries(
                model_dir,
                config.save_summary_steps,
                count_every_steps=config.log_step_count_steps,
                count_every_secs=config.log_step_count_secs,
            )
        )
    if config.enable_progress_bar:
        callbacks.append(StepBar())
    if model_dir and not any(
        isinstance(callback, Checkpointer)
        and (callback.folder.resolve(), callback.prefix) == (model_dir.resolve(), PREFIX)
        for callback in callbacks
    ):
        steps, secs = config.save_checkpoints_steps, config.save_checkpoints_secs
        callbacks.append(
            Checkpointer(
                model_dir,
                every_steps=steps,
                every_secs=secs if steps or secs else _DEFAULT_CHECKPOINT_SECS,
                keep=config.keep_checkpoint_max,
            )
        )
    callbacks.sort(key=lambda callback: isinstance(callback, Checkpointer))
