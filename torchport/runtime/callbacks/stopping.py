"""The callbacks that decide what a signal does to a call."""

import signal
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.distributed.collectives import any_rank, has_xla_ranks
from torchport.runtime.logic import StepLogic
from torchport_compat import signals

# A vote among XLA's ranks waits for the devices, so they hold one only every so many steps.
_XLA_VOTE_STEPS = 50


class KeepSignals(StepCallback):
    """Gives SIGTERM back to the process's own handler, which Lightning replaces.

    Lightning's ignores it while evaluating, and reports success after training.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restore = signals.handlers_restorer()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()
        lightning_internals.skip_sigterm_exchange(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore()


class StopOnSignal(StepCallback):
    """Lets the step finish on every rank, and then leaves as the signal asked."""

    def __init__(self) -> None:
        self._request = signals.StopRequest()
        self._is_stopping = False
        self._undo = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.enter_context(signals.sparing_workers())

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._request, self._is_stopping = signals.StopRequest(), False
        self._undo.enter_context(self._request.deferring())
        lightning_internals.skip_sigterm_exchange(trainer)
        if trainer.received_sigterm:
            self._request.number = signal.SIGTERM

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        self._vote(trainer, module, step)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._is_stopping:
            signals.leave(self._request.number or signal.SIGTERM)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A signal that came after the last step must still end a script that would go on.
        has_come = self._request.number is not None
        if has_come if has_xla_ranks(trainer) else any_rank(trainer, has_come)[0]:
            signals.leave(self._request.number or signal.SIGTERM)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._undo.close()

    on_exception = teardown

    def _vote(self, trainer: Trainer, module: StepLogic, step: int, flag: bool = False) -> bool:
        """Agree on whether to stop. Returns whether any rank has `flag`, in the same exchange."""
        if has_xla_ranks(trainer) and step % _XLA_VOTE_STEPS:
            return False
        flag, self._is_stopping = any_rank(trainer, flag, self._request.number is not None)
        if self._is_stopping:
            module.fit_state.end_burst()
        return flag
