"""The update turn, which is the same for every front end."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from torchport.data.batches import count_examples
from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.distributed.collectives import all_sum
from torchport.runtime.gradients import (
    Gradients,
    StepSum,
    clip_gradients,
    take_gradients,
    trainable,
)
from torchport.runtime.memory_layout import with_channels_last
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.xla import devices as xla
from torchport_compat.errors import ConfigError, TorchportError

if TYPE_CHECKING:
    from torchport.runtime.module import StepModule

# One Lightning iteration costs about as much as a small model's step, so steps share it this long.
_BURST_SECONDS = 0.1


class NanLossError(TorchportError):
    """Training diverged. No checkpoint was written from the diverged state."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, so training stopped; the checkpoints so far are unchanged. Look for NaN in "
            "the data, lower the learning rate, or clip the gradients."
        )


@dataclass(frozen=True)
class GradientRules:
    accumulate: int = 1
    clip: float | None = None
    clip_algorithm: str = "norm"


class Stepper:
    """Turns batches into steps for the length of one `fit`."""

    def __init__(self, module: "StepModule", trainer: Trainer, rules: GradientRules) -> None:
        self._module, self._trainer, self._rules = module, trainer, rules
        self._progress = module.run_progress
        self._optimizers = module.named_optimizers
        self._step_setters = [
            o.set_global_step for o in self._optimizers.values() if hasattr(o, "set_global_step")
        ]
        self._world = trainer.world_size
        self._device = trainer.strategy.root_device
        self._is_xla = self._device.type == "xla"
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._is_mixed = "mixed" in trainer.precision
        self._steps_counter = lightning_internals.step_counter(trainer)

        callbacks = lightning_internals.callbacks(trainer)
        self._at_start = _hooks(callbacks, "on_step_start", StepCallback)
        # A recipe changes weights as a step ends, and the other callbacks must see the result.
        recipe_first = sorted(callbacks, key=lambda c: c.state_key != "RecipeCallback")
        self._at_end = _hooks(recipe_first, "on_step_end", StepCallback)
        self._before_update = _hooks(callbacks, "on_before_optimizer_step", Callback)
        self._before_backward = _hooks(callbacks, "on_before_backward", Callback)
        self._after_backward = _hooks(callbacks, "on_after_backward", Callback)

        loader = trainer.train_dataloader
        self._loader = loader if isinstance(loader, ResumableLoader) else None
        # An Engine has its own summaries, and `self.log` costs more than a small model's step.
        self.logs_to_lightning = (
            self._loader is None
            or bool(trainer.loggers)
            or not all(isinstance(callback, StepCallback) for callback in callbacks)
        )
        self._may_burst = (
            not self.logs_to_lightning
            and self._world == 1  # ranks would disagree on the time
            and self._device.type == "cpu"
            and trainer.precision == "32-true"
            and not lightning_internals.has_batch_hooks(module)
        )
        self._compute_losses: Callable[[Any], Mapping[str, Tensor]] = module.compute_losses
        config = module.engine_settings and module.engine_settings[1]
        if config and config.channels_last and not config.compile and self._device.type == "cpu":
            self._compute_losses = with_channels_last(module.compute_losses, module, self._progress)
        owned = {p for o in self._optimizers.values() for g in o.param_groups for p in g["params"]}
        self._restrict = len(self._optimizers) > 1 or any(
            p.requires_grad and p not in owned for p in module.parameters()
        )
        limits = [trainer.max_steps, module.last_step()]
        self._last_step = min((n for n in limits if n is not None and n >= 0), default=math.inf)
        self._deadline = 0.0
        self._sum: StepSum | None = None
        self._batches_summed = 0
        self._nan_probe = torch.zeros((), device=self._device)

    def run(self, batch: Any) -> None:
        """Train on Lightning's batch, and then on more of the feed's if no one would notice."""
        self._deadline = time.monotonic() + _BURST_SECONDS if self._may_burst else 0.0
        loader = self._loader
        if loader is None:
            self._train_on(batch, self._trainer.is_last_batch)
            return
        while True:
            assert loader.shard is not None
            self._train_on(batch, loader.shard.is_last)
            if loader.shard.is_last or time.monotonic() > self._deadline:
                return
            batch = next(loader)

    @property
    def is_filler(self) -> bool:
        """Whether the batch in hand is another rank's, lent because the pass ran out."""
        share = None if self._loader is None else self._loader.shard
        return share is not None and share.is_filler

    def end_burst(self) -> None:
        """Return to Lightning once the present step is complete."""
        self._deadline = 0.0

    def check_losses(self) -> None:
        """Raise if a loss on an accelerator was not finite. This waits for the device."""
        if not math.isfinite(self._nan_probe.item()):
            raise NanLossError(f"The loss became NaN or infinite by step {self._progress.step}")

    def _train_on(self, batch: Any, ends_pass: bool) -> None:
        module, step = self._module, self._progress.step
        if not self._batches_summed:
            for set_step in self._step_setters:
                set_step(module.schedule_step(step))
            for name, rate in module.learning_rates(step).items():
                for group in self._optimizers[name].param_groups:
                    group["lr"] = rate
            for hook in self._at_start:
                hook(self._trainer, module, step)
        if self._is_xla:
            xla.run_pending(self._device)  # what callbacks left, which would vary the step's graph
            xla.seed_batch(step, self._batches_summed, self._trainer.global_rank)
        losses = self._compute_losses(batch)
        parameters = {name: self._parameters(name, loss) for name, loss in losses.items()}
        with torch.autocast(self._device.type, enabled=False) if self._is_mixed else nullcontext():
            gradients = take_gradients(
                losses, parameters, restrict=self._restrict, backward=self._backward
            )
            self._batches_summed += 1
            if self._world == self._rules.accumulate == 1:
                means = {name: loss.detach() for name, loss in losses.items()}
            else:
                self._sum = self._sum or StepSum()
                self._sum.add(gradients, losses, 0 if self.is_filler else count_examples(batch))
                if self._batches_summed < self._rules.accumulate and not ends_pass:
                    return
                gradients, means = self._take_mean(self._sum)
            self._note_losses(losses, means)
            self._update(gradients)
        self._end_step(ends_pass)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        loss = loss if self._scaler is None else self._scaler.scale(loss)
        for hook in self._before_backward:
            hook(self._trainer, self._module, loss)
        self._module.on_before_backward(loss)
        torch.autograd.backward(loss, **options)
        for hook in self._after_backward:
            hook(self._trainer, self._module)
        self._module.on_after_backward()

    def _parameters(self, name: str, loss: Any) -> list[Tensor]:
        if name not in self._optimizers:
            raise ConfigError(
                f"There is a loss for {name!r}, but the optimizers are {list(self._optimizers)}."
            )
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise ConfigError(f"The loss must be a tensor of one number; {name!r} has {found}.")
        return trainable(self._optimizers[name])

    def _take_mean(self, total: StepSum) -> tuple[Gradients, dict[str, Tensor]]:
        self._sum = None
        if self._world == 1:
            return total.mean()
        parameters = {name: trainable(self._optimizers[name]) for name in total.losses}
        return total.mean_over_ranks(parameters, partial(all_sum, self._trainer))

    def _note_losses(self, losses: Mapping[str, Tensor], means: dict[str, Tensor]) -> None:
        distinct = [means[name] for name in {loss: name for name, loss in losses.items()}.values()]
        total = sum(distinct[1:], distinct[0]).reshape(()) if distinct else None
        self._progress.loss, self._progress.losses = total, means
        if total is None or self._module.tolerates_nan:
            return
        if self._device.type != "cpu":
            self._nan_probe += total * 0  # stays 0 until a loss is NaN or infinite
        elif not math.isfinite(value := total.item()):
            raise NanLossError(f"The loss is {value} in step {self._progress.step + 1}")

    def _update(self, gradients: Gradients) -> None:
        for name, own in gradients.items():
            optimizer = self._optimizers[name]
            for parameter, gradient in own.items():
                parameter.grad = gradient
            if self._scaler is not None and own:
                self._scaler.unscale_(optimizer)
            for hook in self._before_update:
                hook(self._trainer, self._module, optimizer)
            self._module.on_before_optimizer_step(optimizer)
            if self._rules.clip:
                present = [p.grad for p in own if p.grad is not None]
                clip_gradients(present, self._rules.clip, self._rules.clip_algorithm)
            if self._scaler is not None and own:
                self._scaler.step(optimizer)
            else:
                optimizer.step()
            for parameter in own:
                parameter.grad = None
        if self._scaler is not None and any(gradients.values()):
            self._scaler.update()

    def _end_step(self, ends_pass: bool) -> None:
        progress, trainer = self._progress, self._trainer
        if self._loader is not None:
            self._loader.commit()
        else:
            progress.batches += self._batches_summed * self._world
            if ends_pass:
                progress.rewind()
        self._batches_summed = 0
        progress.step += 1
        self._steps_counter.ready = self._steps_counter.completed = progress.step
        self._module.after_step()
        if self._is_xla:  # before any hook, which would compute it twice by reading a value
            xla.run_pending(self._device)
        for hook in self._at_end:
            hook(trainer, self._module, progress.step)
            if self._is_xla:
                xla.run_pending(self._device)
        if progress.step >= self._last_step and progress.step != trainer.max_steps:
            trainer.should_stop = True
        if progress.step >= self._last_step or trainer.should_stop:
            self.end_burst()


def _hooks(callbacks: Iterable[Callback], name: str, base: type[Callback]) -> list[Any]:
    """The bound methods of those callbacks that override the hook."""
    return [
        getattr(callback, name)
        for callback in callbacks
        if isinstance(callback, base) and getattr(type(callback), name) is not getattr(base, name)
    ]
