"""How far a run has come: all that resuming needs besides weights and optimizers."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from torch import Tensor

from torchport_compat.torch_utils.rng import RandomState


@dataclass
class RunProgress:
    """The step, the position in the input and the random state. Checkpoints store these fields."""

    step: int = 0
    epoch: int = 0  # epochs that are complete
    batches: int = 0  # batches of the present epoch that all ranks have trained on
    seed: int | None = None  # of the input's order
    input_fingerprint: int | None = None
    loader_states: list[Tensor] | None = None  # of the loader's own generators, as the epoch began
    random: list[RandomState] = field(default_factory=list)  # one for each rank
    epoch_random: list[RandomState] = field(
        default_factory=list
    )  # as a stock Trainer's epoch began
    tf_import: dict[str, Any] | None = None  # names and masks of the TensorFlow run carried on

    def __post_init__(self) -> None:
        # Lightning files have a place of their own for these.
        self.callback_states: dict[str, Any] = {}
        self.precision_states: dict[str, Any] = {}  # a gradient scaler's, by its plugin's class
        # These two wait here for the optimizers that a user's `configure_optimizers` will make.
        self.optimizer_states: list[dict[str, Any]] = []
        self.scheduler_states: list[dict[str, Any]] = []
        self.loss: Tensor | None = None
        self.losses: dict[str, Tensor] = {}
        # An open input outlives one call of `train`, so that the next need not replay it.
        self.open_input: Any = None

    def rewind(self) -> None:
        """Give up the rest of an epoch that was begun, so that the input starts from its top."""
        self.epoch += self.batches > 0
        self.batches = 0
        self.open_input = None

    def to_dict(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        stored = {"step": checkpoint.get("global_step", 0), **checkpoint.get("torchport", {})}
        progress = cls(
            **{item.name: stored[item.name] for item in fields(cls) if item.name in stored}
        )
        progress.callback_states = dict(checkpoint.get("callbacks") or {})
        progress.precision_states = {k: v for k, v in checkpoint.items() if k.endswith("Precision")}
        return progress

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "open_input": None}
