"""One optimizer and one loss: Lightning makes the backward pass and the update.

Lightning averages over ranks and accumulated batches as if all were of one size. Scaling each
batch's gradient by its size makes that the gradient of the joined batch, also where the last
batch is short or a rank has none.
"""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from torchport.data.batches import count_examples
from torchport.runtime import lightning_internals
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.logic import StepLogic
from torchport.runtime.steps.base import TrainStep
from torchport.runtime.steps.gradients import trainable
from torchport.runtime.steps.reducer import Reducer


class AutomaticStep(TrainStep):
    """Returns the loss to Lightning, and counts the step once Lightning has made it."""

    def __init__(self, module: StepLogic, trainer: Trainer, reducer: Reducer | None) -> None:
        super().__init__(module, trainer)
        (self._optimizer,) = self._optimizers.values()
        self._reducer = reducer
        self._has_run = self._ends_step = False
        self._rounds: list[Tensor] = []  # each one's weight and weighted loss, over all ranks
        self._name = ""

    def run(self, batch: Any) -> Tensor | None:
        losses = self._losses(batch)
        self._has_run = True
        self._ends_step = not lightning_internals.is_accumulating(self._trainer)
        is_whole_step = self._world == self._trainer.accumulate_grad_batches == 1
        loss = None
        if losses:
            ((self._name, loss),) = losses.items()
            loss = loss if is_whole_step else self._weigh(loss.reshape(()), batch)
        if self._ends_step:
            total = self._joined_loss() if loss is None or not is_whole_step else loss.detach()
            if total is None:
                self._record(None, {})
            else:
                self._record(total.reshape(()), {self._name: total})
            self._log()
        return self._idle() if loss is None else loss

    def after_backward(self) -> None:
        if not self._ends_step:
            return
        rounds, self._rounds = self._rounds, []
        if self._reducer is not None:
            self._reducer.finish(self._optimizer, has_gradients=bool(rounds))
        accumulate = self._trainer.accumulate_grad_batches
        if accumulate > 1 and rounds and not self._is_summed:
            # The batches were weighed against the first, since the later sizes were not known.
            factor = accumulate * rounds[0][0] / torch.stack(rounds)[:, 0].sum()
            if not (factor.is_cpu and factor == 1):
                for parameter in trainable(self._optimizer):
                    if parameter.grad is not None:
                        parameter.grad.mul_(factor)
        if self._scaler is not None and lightning_internals.unscales_itself(self._optimizer):
            self._scaler.unscale_(self._optimizer)  # or clipping and hooks would see the scale

    def after_batch(self) -> None:
        self._batches += 1
        if self._has_run and self._ends_step:
            self._rounds = []
            self._finish()
        self._has_run = False

    def _weigh(self, loss: Tensor, batch: Any) -> Tensor:
        """The same value, with the gradient that this batch must have."""
        weight, value = self._weight(count_examples(batch)), loss.detach()
        exact = value.to(torch.promote_types(value.dtype, torch.float32))
        own = torch.stack([torch.ones_like(exact), exact]) * weight
        if self._reducer is None:
            self._rounds.append(all_sum(self._trainer, own))
        else:
            loss, totals = self._reducer.prepare(loss, own, self._optimizer, self._ends_step)
            self._rounds.append(totals)
        scale: Tensor | int = weight * self._world
        if self._is_summed:
            scale *= self._trainer.accumulate_grad_batches
        else:
            scale = scale / self._rounds[0][0]
        if value.is_cpu and scale == 1:  # the usual case; elsewhere, asking would wait
            return loss
        return value + (loss - value) * scale

    def _joined_loss(self) -> Tensor | None:
        if not self._rounds:
            return None
        sums = self._rounds[0] if len(self._rounds) == 1 else torch.stack(self._rounds).sum(0)
        weight, total = sums.unbind()
        return total if self._is_summed else total / weight

    def _idle(self) -> Tensor | None:
        """A loss that reaches no parameter. Lightning refuses None on XLA and under DDP."""
        if self._reducer is not None and self._ends_step:
            self._reducer.bypass()
        if self._scaler is not None and not self._rounds:
            return None  # a gradient scaler refuses a step without gradients
        return torch.zeros((), device=self._device, requires_grad=True)
