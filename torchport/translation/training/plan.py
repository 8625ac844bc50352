"""What a training op does, as data."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchport.translation.training.objectives import Objective
from torchport.translation.training.terms import Term
from torchport_compat.errors import ConfigError, printable
from torchport_compat.graph import Node, Ref


class TrainingError(ConfigError):
    """A part of a training op has no counterpart."""

    def __init__(self, node: Node, why: str, remedy: str = "") -> None:
        remedy = remedy or "Translate the network alone, and write that part of training by hand."
        super().__init__(
            printable(f"Cannot translate the training: the {node.op} {node.name!r} {why}. {remedy}")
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
        settings: The optimizer's other arguments: numbers, or formulas like the rate.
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
    objective: Objective = field(default_factory=Objective)
    stages: tuple[Clip | Term, ...] = ()
    rows_only: bool = False
    before: Term | None = None
    after: Term | None = None


class Average(NamedTuple):
    """A variable that follows another: `average += share * (variable - average)` at each step.

    Attributes:
        when: "first" if the loss waits for it, and else "before" or "after" the update.
    """

    variable: str
    average: str
    share: Term
    node: Node
    when: str = "after"


class Change(NamedTuple):
    """A variable that is given, or has added or taken away, something that the batch decides.

    Attributes:
        how: "copy", "add" or "sub".
        rows: The indices of the rows that change, unless all do.
    """

    how: str
    value: Ref
    rows: Ref | None = None


@dataclass(frozen=True)
class Training:
    """All that one run of a training op does.

    Attributes:
        op: Its name.
        step: The steps that are complete.
        updates: One for each trained variable.
        reported: What the user calls the loss, if it is not what is minimized.
        reduction: "sum" if the loss adds over the batch, and else "mean".
        reports_sum: The same for the loss that is reported.
        averages: The moving averages of variables.
        counters: The scalars that it advances, each with its value as a formula of the step.
        frozen: Trainable variables that the loss reads, and that this op leaves alone.
        others: Every other variable that it writes, with the op that does. The network must either
            update it by itself, as batch norm does, or not read it, or it must be among `changes`.
        possible_changes: How those of `others` change that can be changed after the step.
        changes: Those of them that are.
        elsewhere: Variables that the loss reads, with an op outside this one that changes each.
        carried: The assignments that `training.py` makes, and that the network so leaves out.
        keeps_masks: Whether the network must multiply by its pruning masks, as the graph does.
        apart: The variables that must each be one parameter, since they are treated one by one.
        notes: What the user should know.
    """

    op: str
    step: int
    updates: tuple[Update, ...]
    reported: Objective | None = None
    reduction: str = "mean"
    reports_sum: bool = False
    averages: tuple[Average, ...] = ()
    counters: Mapping[str, Term] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    others: Mapping[str, Node] = field(default_factory=dict)
    possible_changes: Mapping[str, Change] = field(default_factory=dict)
    changes: Mapping[str, Change] = field(default_factory=dict)
    elsewhere: Mapping[str, Node] = field(default_factory=dict)
    carried: frozenset[str] = frozenset()
    keeps_masks: bool = False
    apart: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()

    @property
    def objectives(self) -> tuple[Objective, ...]:
        return tuple(dict.fromkeys(update.objective for update in self.updates))

    @property
    def losses(self) -> tuple[Ref, ...]:
        """The tensors that the losses are made of."""
        objectives = filter(None, (*self.objectives, self.reported))
        return tuple({part.tensor: None for objective in objectives for part in objective.parts})

    @property
    def state(self) -> tuple[Ref, ...]:
        """The tensors that `changes` read."""
        return tuple({ref: None for change in self.changes.values() for ref in change[1:] if ref})

    @property
    def results(self) -> tuple[Ref, ...]:
        """The tensors that a step must compute."""
        directions = (part.direction for objective in self.objectives for part in objective.parts)
        return tuple(dict.fromkeys([*self.losses, *filter(None, directions), *self.state]))

    @property
    def formulas(self) -> list[Term]:
        """The rates, and the other settings that vary."""
        values = {x: None for u in self.updates for x in (u.rate, *u.settings.values())}
        return [value for value in values if isinstance(value, Term)]

    @property
    def fed(self) -> tuple[Ref, ...]:
        """The inputs that `formulas` read."""
        return tuple({part.value: None for term in self.formulas for part in term.find("input")})

    def averages_beside(self, held: Container[str]) -> list[Average]:
        """The averages of a network's variables that are not themselves among those it holds."""
        return [a for a in self.averages if a.variable in held and a.average not in held]
