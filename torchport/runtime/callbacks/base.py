"""Callbacks that follow steps, where Lightning's follow batches."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, TypeVar

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from torchport.runtime import lightning_internals
from torchport.runtime.logic import Scalars

ComputeLosses = Callable[[Any], Mapping[str, Tensor]]
C = TypeVar("C", bound=Callback)


class StepCallback(Callback):
    """A callback that a `StepModule` calls once per step, whatever the accumulation.

    While every callback of an `Engine` run is of this kind, several steps share one Lightning
    iteration, and `on_train_batch_start` and `on_train_batch_end` fire once for all of them.
    `on_before_optimizer_step` still fires at each step, after averaging and before clipping.

    Example:
        >>> class PrintStep(StepCallback):
        ...     def on_step_end(self, trainer, module, step):
        ...         print(step)
        >>> module = torchport.ClassificationEstimatorModule(nn.Linear(2, 2))
        >>> data = [(torch.eye(2), torch.eye(2))]
        >>> _ = torchport.Estimator(module).train(data, steps=2, hooks=[PrintStep()])
        1
        2
    """

    _order: ClassVar[int] = 0  # the runtime's own callbacks go ahead of the user's

    def on_step_start(self, trainer: Trainer, module: Any, step: int) -> None:
        """Called before the forward pass, once the rates are set. `step` steps are complete."""

    def on_step_end(self, trainer: Trainer, module: Any, step: int) -> None:
        """Called after the update. `step` steps are complete, this one included."""

    def wrap_losses(self, compute: ComputeLosses) -> ComputeLosses:
        """What is to give a batch's losses in place of `compute`. Asked once in each `fit`."""
        return compute

    def summaries(self, step: int) -> Scalars:
        """Scalars for TensorBoard; asked for only at the summary interval."""
        return {}


def notify(callbacks: Iterable[Callback], hook: str, *args: object) -> None:
    """Call one of Lightning's hooks, from a loop that is not Lightning's."""
    for callback in callbacks:
        getattr(callback, hook)(*args)


def find_callback(trainer: Trainer, kind: type[C]) -> C | None:
    """The Trainer's first callback of this kind."""
    return next((c for c in lightning_internals.callbacks(trainer) if isinstance(c, kind)), None)


def sort_callbacks(trainer: Trainer, callbacks: Iterable[Callback] | None = None) -> None:
    """Put the Trainer's callbacks, or these in their place, in the runtime's order."""
    ordered = sorted(
        lightning_internals.callbacks(trainer) if callbacks is None else callbacks,
        key=lambda callback: callback._order if isinstance(callback, StepCallback) else 0,
    )
    lightning_internals.set_callbacks(trainer, ordered)
