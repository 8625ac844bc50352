"""What a native recipe can say. Each class is one `type`, and its fields are that type's keys.

Every key has one meaning, whichever side of SparseML the recipe came from.
"""

from dataclasses import dataclass, field
from typing import ClassVar, Literal, NoReturn, TypeGuard

from torchport_compat.errors import ConfigError

Side = Literal["tensorflow", "pytorch"]
Extent = int | Literal["all"]

ALL = "__ALL__"
ALL_PRUNABLE = "__ALL_PRUNABLE__"
REGEX_PREFIX = "re:"
EXACT_ZEROS = "round(n * sparsity)"
ONE_EXTRA_ZERO = "round(n * sparsity) + 1"
BEFORE_FORWARD, AFTER_BACKWARD = "before_forward", "after_backward"
# How near a sparsity must be to that of an N:M mask, as 0.33 is to a third.
RATIO_SLACK = 0.01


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
        keep: If given, the group is not pruned as one, but down to this many weights, as in 2:4.
    """

    inputs: Extent = 1
    outputs: Extent = 1
    kernel: Literal[1, "all"] = 1
    partial: bool = False
    keep: int | None = None

    @property
    def ratio(self) -> float | None:
        """The sparsity at which every group is down to `keep` weights."""
        return None if self.keep is None or self.inputs == "all" else 1 - self.keep / self.inputs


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
class GradualPruning(Bounded, Selection):
    """Zeroes more and more groups of weights, from `init_sparsity` to `final_sparsity`.

    Attributes:
        update_frequency: Epochs between mask updates; 0 updates them at every step.
        global_sparsity: Whether all of `params` are ranked together, not one by one.
        leave_enabled: Whether the last mask stays on after `end_epoch`.
    """

    init_sparsity: float
    final_sparsity: float
    update_frequency: float
    inter_func: str = "cubic"
    global_sparsity: bool = False
    leave_enabled: bool = True
    group: Group = field(default_factory=Group)

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_ratio(self, self.group, self.final_sparsity)


@dataclass(frozen=True, kw_only=True)
class MagnitudePruning(GradualPruning):
    """Prunes the groups with the smallest mean magnitude.

    Attributes:
        zeros: How many of `n` groups become zero.
        first_update: "at_start", or "after_one_step", from which whole steps are then counted.
        layout: Whose order of weights decides which are neighbours and who loses a tie.
        regrow: Whether the optimizer goes on moving a hidden copy of each pruned weight, with
            which it may win its place back at the next update.
        timing: Where in its step a mask changes: "before_forward" or "after_backward".
    """

    type = "magnitude_pruning"

    zeros: str = EXACT_ZEROS
    first_update: str = "at_start"
    layout: Side = "pytorch"
    regrow: bool = False
    timing: str = BEFORE_FORWARD

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.timing == AFTER_BACKWARD and self.first_update != "at_start":
            self.refuse(f"timing: {AFTER_BACKWARD} needs first_update: at_start")
        if self.group.keep and self.zeros != EXACT_ZEROS:
            self.refuse(f"a group with `keep` needs zeros: {EXACT_ZEROS}")


class _PytorchRules:
    """For the pruners that only SparseML's PyTorch side has."""

    zeros: ClassVar[str] = EXACT_ZEROS
    layout: ClassVar[Side] = "pytorch"
    timing: ClassVar[str] = AFTER_BACKWARD


@dataclass(frozen=True, kw_only=True)
class AlternatingPruning(_PytorchRules, Bounded, Selection):
    """AC/DC: dense and sparse phases of `update_frequency` epochs take turns. The last is sparse.

    Attributes:
        final_sparsity: That of every sparse phase, which prunes by magnitude.
        resets_momentum: Whether the optimizer's momentum is zeroed on turning dense.
    """

    type = "acdc_pruning"

    final_sparsity: float
    update_frequency: float
    global_sparsity: bool = True
    leave_enabled: bool = True
    group: Group = field(default_factory=Group)
    resets_momentum: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_ratio(self, self.group, self.final_sparsity)
        epochs = (self.start, self.end_epoch, self.update_frequency)
        if self.update_frequency < 1 or any(epoch % 1 for epoch in epochs):
            self.refuse(
                "AC/DC's phases are whole epochs",
                "Make start_epoch, end_epoch and update_frequency whole numbers.",
            )


@dataclass(frozen=True, kw_only=True)
class SecondOrderPruning(_PytorchRules, GradualPruning):
    """Prunes the weights whose loss costs least, and moves the others to make up for them.

    The cost comes from the Fisher matrix `damp * I + mean(g gᵀ)`, in blocks along its diagonal.

    Attributes:
        num_grads: How many gradients `g` there are. In pairs of a sparsity and a number, the first
            pair holds whose sparsity has not been passed, or else the last.
        batch_size: The examples of each gradient that is sampled. By default, a batch's.
    """

    num_grads: int | tuple[tuple[float, int], ...]
    damp: float
    fisher_block_size: Extent
    batch_size: int | None = None

    @property
    def most_grads(self) -> int:
        return (
            self.num_grads
            if isinstance(self.num_grads, int)
            else max(dict(self.num_grads).values())
        )

    def grads_at(self, sparsity: float) -> int:
        if isinstance(self.num_grads, int):
            return self.num_grads
        counts = (count for limit, count in self.num_grads if limit >= sparsity)
        return next(counts, self.num_grads[-1][1])

    def bytes_per_weight(self) -> int:
        """The memory that an update takes."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ObsPruning(SecondOrderPruning):
    """The Optimal BERT Surgeon, which keeps the inverse of each block.

    Attributes:
        num_recomputations: The even stages of each update, each with gradients of its own.
    """

    type = "obs_pruning"

    global_sparsity: bool = True
    num_grads: int | tuple[tuple[float, int], ...] = 1024
    damp: float = 1e-7
    fisher_block_size: int = 1
    num_recomputations: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.fisher_block_size, int):
            self.refuse("fisher_block_size must be a number", "Try 50.")
        if self.group not in (Group(), Group(inputs=4, partial=True)):
            self.refuse("OBS has no such mask_type", "Use unstructured or block4.")
        if self.group != Group() and self.fisher_block_size % 4:
            self.refuse("block4 needs a fisher_block_size that 4 divides", "Try 32.")

    def bytes_per_weight(self) -> int:
        return 4 * self.fisher_block_size


@dataclass(frozen=True, kw_only=True)
class MfacPruning(SecondOrderPruning):
    """M-FAC, which keeps the gradients of the unpruned weights.

    Attributes:
        reuses_gradients: Whether it takes those of the latest training steps. If there have been
            too few since the last update, it samples its own all the same. By default it takes
            them unless the run is given data to sample from.
    """

    type = "mfac_pruning"

    num_grads: int | tuple[tuple[float, int], ...] = 64
    damp: float = 1e-5
    fisher_block_size: Extent = 2000
    reuses_gradients: bool | None = None

    def bytes_per_weight(self) -> int:
        block = self.fisher_block_size
        return 4 * (self.most_grads + (block if block != "all" and block < self.most_grads else 0))


RankedPruning = MagnitudePruning | AlternatingPruning | SecondOrderPruning
Pruning = ConstantPruning | RankedPruning


def is_late(pruner: Modifier) -> TypeGuard[RankedPruning]:
    """Whether this changes its masks between a backward pass and its update."""
    return isinstance(pruner, RankedPruning) and pruner.timing == AFTER_BACKWARD


def _check_ratio(pruner: Modifier, group: Group, sparsity: float) -> None:
    if group.keep is None:
        return
    if group.ratio is None or group.ratio <= 0 or group != Group(group.inputs, keep=group.keep):
        pruner.refuse("an N:M mask keeps some of M neighbouring inputs", "Write 2:4, for example.")
    if abs(sparsity - group.ratio) > RATIO_SLACK:
        pruner.refuse(
            f"a {group.keep}:{group.inputs} mask has a sparsity of {group.ratio:.2g}, "
            f"not {sparsity:g}"
        )
