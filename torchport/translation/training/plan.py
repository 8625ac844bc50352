"""What a training op does, as data."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchport.translation.training.terms import Term
from torchport_compat.errors import ConfigError, printable
from torchport_compat.graph import Node, Ref

Objective = tuple[tuple[float, Ref], ...]  # what is minimized: tensors, each with its factor


class TrainingError(ConfigError):
    """A part of a training op has no counterpart."""

    def __init__(self, node: Node, why: str, remedy: str = "") -> None:
        remedy = remedy or "Translate the network alone, and write that part of training by hand."
        super().__init__(
            printable(f"Cannot carry training over: the {node.op} {node.name!r} {why}. {remedy}")
        )


class Clip(NamedTuple):
    """Gradients scaled down together, to a norm of at most `limit`.

    Attributes:
        limit: The largest norm.
        norm: The sum of squares. Variables whose clips have the same one are clipped together.
        by_lookup: Whether this gradient counts with a row for each lookup, before they are added.
    """

    limit: float
    norm: Term
    by_lookup: bool = False


Rule = tuple[tuple[str, Term], ...]  # the new value of each slot, and then of "weight"


@dataclass(frozen=True)
class Update:
    """How one variable is trained.

    Attributes:
        variable: Its node.
        node: The op that writes it.
        kind: The optimizer, as `torchport.optim` has it without "Optimizer", or one with a `rule`.
        rate: A formula of the step and of fed scalars.
        settings: The optimizer's other arguments.
        slots: The variable that holds each slot.
        count: How many updates it has had.
        rule: The arithmetic of an optimizer that `torchport.optim` lacks.
        objective: What its gradient is the gradient of.
        stages: What is done to the gradient, in order: clips, and formulas of `GRAD`.
        rows_only: Whether only the rows that were looked up change.
        before: Its new value ahead of the update, such as decoupled weight decay.
        after: Its new value after the update, such as a constraint.
    """

    variable: str
    node: Node
    kind: str
    rate: Term
    settings: Mapping[str, Any] = field(default_factory=dict)
    slots: Mapping[str, str] = field(default_factory=dict)
    count: int = 0
    rule: Rule = ()
    objective: Objective = ()
    stages: tuple[Clip | Term, ...] = ()
    rows_only: bool = False
    before: Term | None = None
    after: Term | None = None


class Average(NamedTuple):
    """A variable that follows another: `average += share * (variable - average)` at each step."""

    variable: str
    average: str
    share: Term
    node: Node


@dataclass(frozen=True)
class Training:
    """All that one run of a training op does.

    Attributes:
        op: Its name.
        step: The steps that are complete.
        updates: One for each trained variable.
        reported: The tensor that the user calls the loss, if it is not what is minimized.
        reduction: "sum" if the loss adds over the batch, and else "mean".
        scalar_losses: Those of `losses` that are known to be one number.
        averages: The moving averages of variables.
        counters: The scalars that it advances, each with its value as a formula of the step.
        frozen: Trainable variables that the loss reads, and that this op leaves alone.
        others: Every other variable that it writes, with the op that does. The network must either
            update it by itself, as batch norm does, or not read it.
        notes: What the user should know.
    """

    op: str
    step: int
    updates: tuple[Update, ...]
    reported: Ref | None = None
    reduction: str = "mean"
    scalar_losses: frozenset[Ref] = frozenset()
    averages: tuple[Average, ...] = ()
    counters: Mapping[str, Term] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    others: Mapping[str, Node] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    @property
    def objectives(self) -> tuple[Objective, ...]:
        return tuple(dict.fromkeys(update.objective for update in self.updates))

    @property
    def losses(self) -> tuple[Ref, ...]:
        """The tensors that a step must compute."""
        refs = [ref for objective in self.objectives for _, ref in objective]
        return tuple(dict.fromkeys([*refs, *filter(None, [self.reported])]))

    @property
    def fed(self) -> tuple[Ref, ...]:
        """The inputs that the rates read."""
        return tuple({part.value: None for u in self.updates for part in u.rate.find("input")})

    def averages_beside(self, held: Container[str]) -> list[Average]:
        """The averages of a network's variables that are not themselves among those it holds."""
        return [a for a in self.averages if a.variable in held and a.average not in held]
