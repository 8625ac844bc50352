"""An Engine's faster route on several processes: the automatic step, without Lightning's loop."""

import math
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from torchport.runtime.logic import StepLogic
from torchport.runtime.steps.automatic import AutomaticStep
from torchport.runtime.steps.hooks import UpdateHooks
from torchport.runtime.steps.reducer import Reducer

# By count and not by time, since all ranks must return to Lightning after the same step.
_BURST_STEPS = 32


class DirectDDPStep(AutomaticStep):
    """Does what Lightning would do with the loss, in its order and through DDP's reducer."""

    _reducer: Reducer

    def __init__(self, module: StepLogic, trainer: Trainer, reducer: Reducer) -> None:
        super().__init__(module, trainer, reducer)
        self._hooks = UpdateHooks(module, trainer)
        self._is_first = True

    def run(self, batch: Any) -> Tensor | None:
        state, loader = self._state, self._loader
        assert loader is not None
        if self._is_first:  # and so after every callback's `on_train_start`
            self._reducer.skip_gloo()
        state.burst_deadline, self._is_first = math.inf, False
        while True:
            self._train_on(batch)
            if loader.is_at_end or not (
                state.burst_deadline and self._progress.step % _BURST_STEPS
            ):
                return self._progress.loss
            batch = next(loader)

    def after_batch(self) -> None:
        """Each step has been counted already."""

    def _train_on(self, batch: Any) -> None:
        loss, optimizer = super().run(batch), self._optimizer
        assert loss is not None
        self._hooks.before_zero_grad(optimizer)
        optimizer.zero_grad()
        self._hooks.before_backward(loss)
        self._reducer.expect_backward(loss)
        loss.backward()
        self._hooks.after_backward()
        self._hooks.before_update(optimizer)
        optimizer.step()
        super().after_batch()
