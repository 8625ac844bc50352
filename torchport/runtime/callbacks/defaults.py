"""The callbacks of an Engine's call: the user's hooks, and those that the runtime adds."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.callbacks.checkpointer import Checkpointer
from torchport.runtime.callbacks.progress_bar import StepBar
from torchport.runtime.callbacks.resume import Resume
from torchport.runtime.callbacks.stopping import KeepSignals, StopOnSignal
from torchport.runtime.callbacks.summaries import Summaries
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
        isinstance(callback, Checkpointer) and callback.serves(model_dir) for callback in callbacks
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
    if not any(isinstance(callback, Checkpointer) for callback in callbacks):
        # With nothing to save, several ranks are spared the vote that follows each step.
        callbacks.append(StopOnSignal() if trainer.world_size == 1 else KeepSignals())
    callbacks.sort(key=lambda callback: isinstance(callback, StopOnSignal))
