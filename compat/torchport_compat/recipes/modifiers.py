"""What a native recipe can say. Each class is one `type`, and its fields are that type's keys.

Every key has one meaning, whichever side of SparseML the recipe came from.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NoReturn

from torchport_compat.errors import ConfigError

Side = Literal["tensorflow", "pytorch"]
Extent = int | Literal["all"]

ALL = "__ALL__"
ALL_PRUNABLE = "__ALL_PRUNABLE__"
REGEX_PREFIX = "re:"
EXACT_ZEROS = "round(n * sparsity)"
ONE_EXTRA_ZERO = "round(n * sparsity) + 1"


@dataclass(frozen=True)
class Pattern:
    """An exact name, a `re:` pattern or one of the two `__ALL` words, and where it is written."""

    text: str
    where: str = field(default="recipe", compare=False)


@dataclass(frozen=True)
class Group:
    """The weights that are pruned together, as their extent along each axis of a layer.

    Attributes:
        kernel: 1 for a group per kernel position, "all" for one that spans the kernel.
        partial: Whether a smaller group may end an axis that the extent does not divide.
    """

    inputs: Extent = 1
    outputs: Extent = 1
    kernel: Literal[1, "all"] = 1
    partial: bool = False


@dataclass(frozen=True, kw_only=True)
class Modifier:
    """Something that holds from `start_epoch` to `end_epoch`. None leaves that end open."""

    type: ClassVar[str]

    start_epoch: float | None = None
    end_epoch: float | None = None
    where: str = field(default="recipe", compare=False)

    def __post_init__(self) -> None:
        if self.end_epoch is not None and self.end_epoch < self.start:
            self.refuse(f"end_epoch ({self.end_epoch:g}) is before start_epoch ({self.start:g})")

    @property
    def start(self) -> float:
        """The epoch at which this begins."""
        return self.start_epoch or 0.0

    def refuse(self, problem: str, remedy: str = "Correct one of them.") -> NoReturn:
        """Raise a ConfigError that says where this modifier is written."""
        raise ConfigError(f"{self.where}: {problem}. {remedy}")


@dataclass(frozen=True, kw_only=True)
class Bounded(Modifier):
    """A modifier that must say when it ends."""

    end_epoch: float = field()

    def __post_init__(self) -> None:
        if self.end_epoch is None:
            self.refuse("end_epoch must be 0 or more", "Give the epoch at which this ends.")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class EpochRange(Modifier):
    """Training stops at `end_epoch`."""

    type = "epoch_range"


@dataclass(frozen=True, kw_only=True)
class Rate(Modifier):
    """A learning rate. After `end_epoch` it keeps its last value until another starts."""

    param_groups: tuple[int, ...] | None = None
    covers_earlier_steps: bool = False


@dataclass(frozen=True, kw_only=True)
class ConstantRate(Rate):
    """One rate."""

    type = "constant_rate"

    learning_rate: float


@dataclass(frozen=True, kw_only=True)
class StepRate(Rate):
    """`init_lr`, multiplied by `gamma` every `step_size` epochs from the start."""

    type = "step_rate"

    init_lr: float
    gamma: float
    step_size: float


@dataclass(frozen=True, kw_only=True)
class MilestoneRate(Rate):
    """`init_lr`, multiplied by `gamma` at each of the absolute epochs in `milestones`."""

    type = "milestone_rate"

    init_lr: float
    gamma: float
    milestones: tuple[float, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        for epoch in self.milestones:
            if epoch <= self.start or (self.end_epoch is not None and epoch >= self.end_epoch):
                self.refuse(
                    f"the milestone {epoch:g} is not between start_epoch and end_epoch",
                    "Milestones are absolute epochs.",
                )


@dataclass(frozen=True, kw_only=True)
class CosineRestartsRate(Rate):
    """Half a cosine from `init_lr` down to `lr_min`, begun again every `cycle_epochs`."""

    type = "cosine_restarts_rate"

    init_lr: float
    lr_min: float
    cycle_epochs: float


@dataclass(frozen=True, kw_only=True)
class CurveRate(Bounded, Rate):
    """From `init_lr` to `final_lr` along `lr_func`; `cyclic_linear` does so in every cycle."""

    type = "curve_rate"

    lr_func: str
    init_lr: float
    final_lr: float
    cycle_epochs: float = 1.0


@dataclass(frozen=True, kw_only=True)
class WeightDecay(Modifier):
    """The optimizer's weight decay."""

    type = "weight_decay"

    weight_decay: float
    param_groups: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Distillation(Modifier):
    """The loss becomes `(1 - hardness) * loss + hardness * T² * KL(teacher || student)`.

    Attributes:
        temperature: T, by which both networks' logits are divided.
        output_keys: The outputs to compare, by key or position. By default, all.
        teacher_input_keys: The student's inputs that the teacher gets. By default, all.
    """

    type = "distillation"

    hardness: float = 0.5
    temperature: float = 2.0
    output_keys: tuple[str, ...] | None = None
    teacher_input_keys: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Selection(Modifier):
    """A modifier that acts on some of the parameters."""

    params: tuple[Pattern, ...]


@dataclass(frozen=True, kw_only=True)
class Trainable(Selection):
    """Freezes or thaws parameters."""

    type = "trainable"

    trainable: bool
    params_strict: bool = True


@dataclass(frozen=True, kw_only=True)
class ConstantPruning(Selection):
    """Weights that are zero at the start stay zero until the end."""

    type = "constant_pruning"


@dataclass(frozen=True, kw_only=True)
class MagnitudePruning(Bounded, Selection):
    """Gradually zeroes the groups of weights with the smallest mean magnitude.

    Attributes:
        update_frequency: Epochs between mask updates; 0 updates them at every step.
        global_sparsity: Whether all of `params` are ranked together, not one by one.
        leave_enabled: Whether the last mask stays on after `end_epoch`.
        zeros: How many of `n` groups become zero.
        first_update: "at_start", or "after_one_step", from which whole steps are then counted.
        layout: Whose order of weights decides which are neighbours and who loses a tie.
        regrow: Whether the optimizer goes on moving a hidden copy of each pruned weight, with
            which it may win its place back at the next update.
    """

    type = "magnitude_pruning"

    init_sparsity: float
    final_sparsity: float
    update_frequency: float
    inter_func: str = "cubic"
    global_sparsity: bool = False
    leave_enabled: bool = True
    group: Group = field(default_factory=Group)
    zeros: str = EXACT_ZEROS
    first_update: str = "at_start"
    layout: Side = "pytorch"
    regrow: bool = False


Pruning = ConstantPruning | MagnitudePruning
