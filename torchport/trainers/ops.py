"""What a trainer logs, and the updates that follow its steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchport.runtime.front_end import FrontEnd
from torchport.trainers.losses import (
    resolve,
)
from torchport_compat.errors import ConfigError


class TrainerOps(FrontEnd):
    """The part of `BaseTrainer` that holds `log_ops`, `img_ops` and `update_ops`."""

    def __init__(self) -> None:
        super().__init__()
        self.log_ops: dict[str, Any] = {}
        self.img_ops: dict[str, Any] = {}
        self.update_ops: list[Callable[[], object]] = []
        self._is_muted = False

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Lightning's `log`, except while `make_losses` runs only to show its keys or layers."""
        if not self._is_muted:
            super().log(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # What a step left here holds its graph, which cannot be copied.
        state = super().__getstate__()
        for name in ("log_ops", "img_ops"):
            state[name] = {k: v for k, v in state[name].items() if not _is_of_a_step(v)}
        return state

    @contextmanager
    def _separate_ops(self, *, mutes_log: bool = True) -> Iterator[None]:
        """Keep what the block logs, and the updates that it asks for, out of training."""
        before = dict(self.log_ops), dict(self.img_ops), list(self.update_ops), self._is_muted
        self._is_muted = mutes_log
        try:
            yield
        finally:
            self.log_ops, self.img_ops, self.update_ops, self._is_muted = before

    def _images(self) -> dict[str, Any]:
        return {name: resolve(batch) for name, batch in self.img_ops.items()}

    def _logged(self) -> dict[str, Tensor]:
        scalars = {}
        for name, value in self.log_ops.items():
            scalar = torch.as_tensor(resolve(value), device=self.device).detach()
            if scalar.numel() != 1:
                raise ConfigError(
                    f"log_ops[{name!r}] must be one number, but has the shape "
                    f"{list(scalar.shape)}. Take its mean."
                )
            scalars[name] = scalar.float().reshape(())
        return scalars


def _is_of_a_step(value: Any) -> bool:
    return isinstance(value, Tensor) or "<" in getattr(value, "__qualname__", "")
