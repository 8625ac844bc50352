"""`MultiStageTrainer`: the config says which losses train during which steps."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchport.trainers.base import BaseTrainer
from torchport.trainers.config import as_number
from torchport.trainers.losses import check_known
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.torch_utils.wrappers import unwrap


class Stage(NamedTuple):
    number: int
    end: int | None
    losses: list[str]


class MultiStageModel(nn.Module):
    """The network of a `MultiStageTrainer`, which can act differently in each stage.

    Attributes:
        stage: The key of the stage in progress. Between steps, that of the last step.

    Example:
        >>> class Net(MultiStageModel):
        ...     def forward(self, x):
        ...         return x if self.stage < 2 else x.relu()
    """

    stage: int = 0


class MultiStageTrainer(BaseTrainer):
    """A trainer that uses different losses in each stage. It takes the arguments of `BaseTrainer`.

    The current stage is the first, in the order of the keys of the config's `stages`, whose `end`
    is still ahead. Only the last stage may omit `end`. If it has one, training stops there.

    Example:
        >>> class Staged(MultiStageTrainer):
        ...     def make_losses(self, batch):
        ...         error = (self.model(batch) - batch).square().mean()
        ...         return {"encoder": error, "decoder": error}
        >>> stages = {
        ...     1: {"name": "pretrain", "end": 300, "losses": ["decoder"]},
        ...     2: {"name": "train", "losses": ["encoder", "decoder"]},
        ... }
        >>> trainer = Staged({"lr": 1e-3, "num_steps": 900, "stages": stages}, MultiStageModel())
    """

    model: MultiStageModel

    def __init__(
        self,
        config: Mapping[str, Any] | StrPath,
        model: MultiStageModel,
        root: StrPath | None = None,
    ) -> None:
        super().__init__(config, model, root)
        if not isinstance(unwrap(model), MultiStageModel):
            raise ConfigError(
                f"A MultiStageTrainer tells its model the stage, so {type(model).__name__} must "
                "subclass torchport.trainers.MultiStageModel."
            )
        self._stages = read_stages(self.config.get("stages"))
        self._show_stage(0)

    def determine_current_stage(self) -> int:
        """The key of the stage that the present step belongs to."""
        return self._stage_at(self.global_step).number

    def compute_losses(self, batch: Any) -> Mapping[str, Tensor]:
        self.model.stage = self.determine_current_stage()
        return super().compute_losses(batch)

    def last_step(self) -> int | None:
        ends = [super().last_step(), self._stages[-1].end]
        return min((end for end in ends if end is not None), default=None)

    def summaries(self) -> dict[str, Tensor | float]:
        return {**super().summaries(), "stage": self.model.stage}

    def _after_restoring(self) -> None:
        self._show_stage(max(self.global_step - 1, 0))

    def _plan_turns(self) -> None:
        for stage in self._stages:
            check_known(stage.losses, self._rate_factors, f"Stage {stage.number}")

    def _turn_at(self, step: int) -> Sequence[str]:
        number = self.determine_current_stage()
        for stage in self._stages:
            if stage.number == number:
                return stage.losses
        raise ConfigError(f"determine_current_stage returned {number!r}, which is not a stage.")

    def _stage_at(self, step: int) -> Stage:
        ahead = (stage for stage in self._stages if stage.end is None or step < stage.end)
        return next(ahead, self._stages[-1])

    def _show_stage(self, step: int) -> None:
        self.model.stage = self._stage_at(step).number


def read_stages(stages: Any) -> list[Stage]:
    """The config's stages in the order of their keys, checked."""
    if not isinstance(stages, Mapping) or not stages:
        raise ConfigError(
            "The config needs `stages`, a mapping such as {1: {end: 100, losses: [decoder]}, "
            f"2: {{losses: [encoder, decoder]}}}}. It is {stages!r}."
        )
    ordered = sorted((_read_stage(*item) for item in stages.items()), key=lambda s: s.number)
    for earlier, later in pairwise(ordered):
        if earlier.number == later.number:
            raise ConfigError(f"Stage {later.number} is given twice. Renumber one.")
        if earlier.end is None:
            raise ConfigError(
                f"Stage {earlier.number} has no end, so stage {later.number} would never begin. "
                "Give it one."
            )
        if later.end is not None and later.end <= earlier.end:
            raise ConfigError(
                f"Stage {later.number} ends at step {later.end}, which is not after stage "
                f"{earlier.number}'s end at {earlier.end}. An end counts from the start of the run."
            )
    return ordered


def _read_stage(key: Any, options: Any) -> Stage:
    # JSON and TOML have only text for keys, and as text "10" would come before "2".
    is_digits = isinstance(key, str) and key.isdecimal()
    number = count("A stage's key", int(key) if is_digits else key, least=0)
    losses = options.get("losses") if isinstance(options, Mapping) else None
    if not isinstance(losses, list | tuple):
        raise ConfigError(
            f"Stage {number} needs `losses`, a list of loss keys that may be empty. It is "
            f"{options!r}."
        )
    end = as_number(options.get("end"))
    if end is None or (isinstance(end, int | float) and end < 0):
        return Stage(number, None, list(losses))
    return Stage(number, count(f"Stage {number}'s end", end, least=0), list(losses))
