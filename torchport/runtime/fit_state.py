"""What a module and its callbacks can know of the `fit` in progress."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchport.optim import LookupGradients
from torchport.runtime.allocator import HeapReserve
from torchport_compat.errors import TorchportError


class NanLossError(TorchportError):
    """Training diverged. No checkpoint was written from the diverged state."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, so training stopped; the checkpoints so far are unchanged. Look for NaN in "
            "the data, lower the learning rate, or clip the gradients."
        )


@dataclass
class FitState:
    """Written by the training step. Outside a `fit`, every field has its default."""

    is_running: bool = False
    is_direct: bool = False  # an Engine steps by hand where Lightning could, because it is faster
    is_filler: bool = False  # the epoch ran out before this rank, so its batch must not count
    counts_penalties: bool = True  # with a summed loss, only one batch of each step does
    logs_to_lightning: bool = True  # an Engine needs no `self.log` for its own summaries
    burst_deadline: float = 0.0  # until then, steps share one of Lightning's iterations
    penalty: Tensor | None = None  # what `regularized` added to the latest loss
    on_outputs: Callable[[Any, tuple[Any, ...]], None] | None = None  # set while a teacher listens
    lookups: LookupGradients | None = None  # set while embeddings' gradients are clipped
    heap: HeapReserve = field(default_factory=HeapReserve)
    _unchecked: tuple[Tensor, int] | None = None

    def end_burst(self) -> None:
        """Return to Lightning once the present step is complete."""
        self.burst_deadline = 0.0

    def watch_loss(self, loss: Tensor, step: int) -> None:
        """Raise if `loss` is not finite: at once on a CPU, and elsewhere in `check_losses`."""
        if not loss.is_cpu:
            before = self._unchecked[0] if self._unchecked else loss.new_zeros(())
            self._unchecked = (before + loss * 0, step)  # 0 until a loss is NaN or infinite
        elif not math.isfinite(value := loss.item()):
            raise NanLossError(f"The loss is {value} in step {step}")

    def check_losses(self) -> None:
        """Raise if a loss on an accelerator was not finite. This waits for the device."""
        if self._unchecked and not math.isfinite(self._unchecked[0].item()):
            raise NanLossError(f"The loss became NaN or infinite by step {self._unchecked[1]}")
