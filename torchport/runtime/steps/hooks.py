"""The hooks around a backward pass and an update, for steps that Lightning does not make."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from torchport.runtime import lightning_internals


class UpdateHooks:
    """Calls the callbacks' hooks and then the module's, as Lightning does."""

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self._module, self._trainer = module, trainer
        callbacks = lightning_internals.callbacks(trainer)
        self._before_backward = bound_hooks(callbacks, "on_before_backward", Callback)
        self._after_backward = bound_hooks(callbacks, "on_after_backward", Callback)
        self._before_update = bound_hooks(callbacks, "on_before_optimizer_step", Callback)
        self._before_zero_grad = bound_hooks(callbacks, "on_before_zero_grad", Callback)

    def before_backward(self, loss: Tensor) -> None:
        for hook in self._before_backward:
            hook(self._trainer, self._module, loss)
        self._module.on_before_backward(loss)

    def after_backward(self) -> None:
        for hook in self._after_backward:
            hook(self._trainer, self._module)
        self._module.on_after_backward()

    def before_update(self, optimizer: Optimizer) -> None:
        """The hooks, and then the Trainer's clipping."""
        trainer, module = self._trainer, self._module
        for hook in self._before_update:
            hook(trainer, module, optimizer)
        module.on_before_optimizer_step(optimizer)
        module.configure_gradient_clipping(
            optimizer,
            gradient_clip_val=trainer.gradient_clip_val,
            gradient_clip_algorithm=trainer.gradient_clip_algorithm,
        )

    def before_zero_grad(self, optimizer: Optimizer) -> None:
        for hook in self._before_zero_grad:
            hook(self._trainer, self._module, optimizer)
        self._module.on_before_zero_grad(optimizer)


def bound_hooks(callbacks: Iterable[Callback], name: str, base: type[Callback]) -> list[Any]:
    """The bound methods of those callbacks that override the hook."""
    return [
        getattr(callback, name)
        for callback in callbacks
        if isinstance(callback, base)
        and (name in vars(callback) or getattr(type(callback), name) is not getattr(base, name))
    ]
