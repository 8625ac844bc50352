"""Callbacks that follow steps, where Lightning's follow batches."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

if TYPE_CHECKING:
    from torchport.runtime.module import StepModule

# A key is a tag, or (folder, tag) for a TensorBoard run in a subfolder.
Scalars = Mapping[Any, Tensor | float]


class StepCallback(Callback):
    """A callback that a `StepModule` calls once per step, whatever the accumulation.

    While every callback of an `Engine` run is of this kind, several steps share one Lightning
    iteration, and `on_train_batch_start` and `on_train_batch_end` fire once for all of them.
    `on_before_optimizer_step` still fires at each step, after averaging and before clipping.
    """

    def on_step_start(self, trainer: Trainer, module: "StepModule", step: int) -> None:
        """Called before the forward pass, once the rates are set. `step` steps are complete."""

    def on_step_end(self, trainer: Trainer, module: "StepModule", step: int) -> None:
        """Called after the update. `step` steps are complete, this one included."""

    def summaries(self, step: int) -> Scalars:
        """Scalars for TensorBoard; asked for only at the summary interval."""
        return {}


def notify(callbacks: Iterable[Callback], hook: str, *args: object) -> None:
    """Call one of Lightning's hooks, from a loop that is not Lightning's."""
    for callback in callbacks:
        getattr(callback, hook)(*args)
