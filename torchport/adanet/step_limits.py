"""The limit of one call of `train`, which may span several iterations."""

from dataclasses import dataclass
from typing import Self

from torchport.runtime import Engine, StepModule
from torchport.runtime.checkpointing.files import checkpoint_path, is_native, read_checkpoint
from torchport.runtime.progress import RunProgress
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError


@dataclass(frozen=True)
class StepLimit:
    """Where a call ends: at `max_steps`, when the pass `only_epoch` does, or at neither."""

    max_steps: int | None = None
    only_epoch: int | None = None

    @classmethod
    def of_call(
        cls, engine: Engine, steps: int | None, max_steps: int | None, *, ends_by_itself: bool
    ) -> Self:
        steps, max_steps = optional_count("steps", steps), optional_count("max_steps", max_steps, 0)
        if steps is None:
            is_limited = max_steps is not None or ends_by_itself
            return cls(max_steps, None if is_limited else _start(engine).epoch)
        if max_steps is not None:
            raise ConfigError("Give steps or max_steps, not both.")
        return cls(_start(engine).step + steps)

    @property
    def epochs(self) -> int | None:
        return None if self.only_epoch is None else 1

    def is_spent(self, module: StepModule) -> bool:
        if self.only_epoch is not None:
            return module.run_progress.epoch != self.only_epoch
        return self.max_steps is not None and module.global_step >= self.max_steps


def _start(engine: Engine) -> RunProgress:
    """Where `engine.train` will begin. It restores only once all its ranks have started."""
    latest, own = engine.latest_checkpoint(), engine.module.run_progress
    if latest is None or latest == checkpoint_path(latest.parent, own.step):
        return own
    if is_native(latest):
        return RunProgress.from_checkpoint(read_checkpoint(latest.parent))
    with open_checkpoint(latest) as checkpoint:
        return RunProgress(step=checkpoint.step or 0, epoch=own.epoch)
