"""Several optimizers, or turns: each loss gets its backward pass and its update by hand.

Two `manual_backward` calls on one forward pass fail under DDP, so the gradients are taken without
it, and then averaged in one exchange.
"""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from torchport.data.batches import count_examples
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.logic import StepLogic
from torchport.runtime.steps.base import TrainStep
from torchport.runtime.steps.gradients import Gradients, StepSum, take_gradients, trainable
from torchport.runtime.steps.hooks import UpdateHooks
from torchport.runtime.steps.scaling import DivergedOptimizers
from torchport_compat.torch_utils.optimizers import parameters_of

# One Lightning iteration costs about as much as a small model's step, so steps share it this long.
_BURST_SECONDS = 0.1


class ManualStep(TrainStep):
    """Makes the whole step inside `training_step`, with the Trainer's accumulation and clipping.

    Args:
        bursts: Whether to go on with further batches, which no callback would miss.
    """

    def __init__(self, module: StepLogic, trainer: Trainer, *, bursts: bool) -> None:
        super().__init__(module, trainer)
        self._bursts = bursts
        self._is_mixed = "mixed" in trainer.precision
        self._hooks = UpdateHooks(module, trainer)
        owned = set(parameters_of(*self._optimizers.values()))
        self._restrict = len(self._optimizers) > 1 or any(
            p.requires_grad and p not in owned for p in module.parameters()
        )
        self._is_plain = not (self._restrict or self._is_mixed or self._scaler or self._world > 1)
        self._sum: StepSum | None = None
        self._diverged: DivergedOptimizers | None = None
        if self._scaler is not None and module.tolerates_nan:
            self._diverged = DivergedOptimizers(self._scaler, self._optimizers)

    def run(self, batch: Any) -> Tensor | None:
        state, loader = self._state, self._loader
        state.burst_deadline = time.monotonic() + _BURST_SECONDS if self._bursts else 0.0
        while True:
            ends_epoch = self._trainer.is_last_batch if loader is None else loader.is_at_end
            self._train_on(batch, ends_epoch)
            if loader is None or ends_epoch or time.monotonic() > state.burst_deadline:
                break
            batch = next(loader)
        if not self._batches:
            self._log()
        return self._progress.loss

    def _train_on(self, batch: Any, ends_epoch: bool) -> None:
        losses = self._losses(batch)
        parameters = {name: trainable(self._optimizers[name]) for name in losses}
        accumulate = self._trainer.accumulate_grad_batches
        if self._is_plain and accumulate == 1 and len(losses) == 1:
            ((name, loss),) = losses.items()
            if parameters[name]:
                self._train_plainly(name, loss)
                return
        with torch.autocast(self._device.type, enabled=False) if self._is_mixed else nullcontext():
            gradients = take_gradients(
                losses, parameters, restrict=self._restrict, backward=self._backward
            )
            self._batches += 1
            if self._world == accumulate == 1:
                joined = {name: loss.detach() for name, loss in losses.items()}
            else:
                self._sum = self._sum or StepSum(divides=not self._is_summed)
                self._sum.add(gradients, losses, self._weight(count_examples(batch)))
                if self._batches < accumulate and not ends_epoch:
                    return
                gradients, joined = self._join(self._sum)
            self._record(_total(losses, joined), joined)
            self._update(gradients)
        self._finish()

    def _train_plainly(self, name: str, loss: Tensor) -> None:
        """The usual step, in which the gradients can stay where the backward pass leaves them."""
        optimizer, value = self._optimizers[name], loss.detach()
        self._record(value.reshape(()) if value.ndim else value, {name: value})
        self._backward(loss)
        self._batches += 1
        self._hooks.before_update(optimizer)
        optimizer.step()
        self._hooks.before_zero_grad(optimizer)
        optimizer.zero_grad()
        self._finish()

    def _backward(self, loss: Tensor, **options: Any) -> None:
        loss = loss if self._scaler is None else self._scaler.scale(loss)
        self._hooks.before_backward(loss)
        torch.autograd.backward(loss, **options)
        self._hooks.after_backward()

    def _join(self, total: StepSum) -> tuple[Gradients, dict[str, Tensor]]:
        self._sum = None
        if self._world == 1:
            return total.on_this_rank()
        parameters = {name: trainable(self._optimizers[name]) for name in total.losses}
        return total.over_ranks(parameters, partial(all_sum, self._trainer))

    def _update(self, gradients: Gradients) -> None:
        scaler = self._scaler
        scaled = {name for name, own in gradients.items() if own} if scaler else set()
        next_scale = None
        if self._diverged is not None:
            next_scale = self._diverged.look_at(gradients)
            scaled -= self._diverged.names
        for name, own in gradients.items():
            optimizer = self._optimizers[name]
            for parameter, gradient in own.items():
                parameter.grad = gradient
            if scaler and name in scaled:
                scaler.unscale_(optimizer)
            self._hooks.before_update(optimizer)
            if scaler and name in scaled:
                scaler.step(optimizer)
            else:
                optimizer.step()
            self._hooks.before_zero_grad(optimizer)
            for parameter in own:
                parameter.grad = None
        if scaler and scaled:
            scaler.update(next_scale)


def _total(losses: Mapping[str, Tensor], joined: Mapping[str, Tensor]) -> Tensor | None:
    """The sum of the joined losses, in which names that share a tensor count once."""
    distinct = [joined[name] for name in {loss: name for name, loss in losses.items()}.values()]
    return sum(distinct[1:], distinct[0]).reshape(()) if distinct else None
