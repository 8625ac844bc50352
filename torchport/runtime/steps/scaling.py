"""One gradient scaler for optimizers of which some may diverge, as AdaNet's candidates do."""

from collections.abc import Iterable, Mapping

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchport.runtime.steps.gradients import Gradients, trainable

_FIRST_SCALE = 2.0**16


class DivergedOptimizers:
    """The names of those whose overflows no scale can mend.

    The scaler halves its scale whenever any optimizer overflows, so one of these would take it to
    zero. They step without it instead, and turn NaN as they would in float32.
    """

    def __init__(self, scaler: GradScaler, optimizers: Mapping[str, Optimizer]) -> None:
        self._scaler = scaler
        self.names = {name for name, each in optimizers.items() if not _are_finite(trainable(each))}

    def look_at(self, gradients: Gradients) -> float | None:
        """Add those that overflow at a scale of 1. If there are any, returns the next scale."""
        if self._scaler.get_scale() > 1:
            return None
        found = {name for name, own in gradients.items() if not _are_finite(own.values())}
        is_new = not found <= self.names
        self.names |= found
        return _FIRST_SCALE if is_new else None


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all((x.coalesce().values() if x.is_sparse else x).isfinite().all() for x in tensors)
