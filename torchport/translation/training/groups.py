"""From the updates of TensorFlow's variables to optimizers over the network's parameters."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchport.translation.training.plan import Clip, Rule, TrainingError, Update
from torchport.translation.training.terms import WEIGHT, Term, match, rewrite, wildcards

Homes = Mapping[str, Sequence[str]]  # each variable's parameters

DECAY = Term("setting", value="weight_decay_rate")


class Pass(NamedTuple):
    """One stage of the gradients of some variables."""

    stage: Clip | Term
    updates: tuple[Update, ...]


@dataclass
class Optimizer:
    """The updates that one torch optimizer makes, in groups that have the same settings."""

    name: str
    groups: list[list[Update]] = field(default_factory=list)

    @property
    def updates(self) -> list[Update]:
        return [update for group in self.groups for update in group]

    @property
    def first(self) -> Update:
        return self.groups[0][0]

    def passes(self) -> Iterator[Pass]:
        """The stages in an order that holds for every variable, with like stages joined."""
        queues = [(update, deque(update.stages)) for update in self.updates]
        while queues := [(update, queue) for update, queue in queues if queue]:
            heads = defaultdict(list)
            for update, queue in queues:
                heads[_kind_of(queue[0])].append((update, queue))
            ready = [own for own in heads.values() if _is_whole(own[0][1][0], len(own))]
            if not ready:
                raise TrainingError(queues[0][0].node, "shares its clipping with another optimizer")
            ready.sort(key=lambda own: isinstance(own[0][1][0], Clip))  # so that more clips join
            stages = [queue.popleft() for _, queue in ready[0]]
            yield Pass(stages[0], tuple(update for update, _ in ready[0]))


def _kind_of(stage: Clip | Term) -> object:
    if isinstance(stage, Term):
        return stage
    return stage.limit, stage.norm if stage.norm.op == "total" else None


def _is_whole(stage: Clip | Term, count: int) -> bool:
    return isinstance(stage, Term) or stage.norm.op != "total" or len(stage.norm.value) == count


def group_updates(updates: Sequence[Update]) -> list[Optimizer]:
    """As few optimizers as will do: one for each kind and loss."""
    kinds: dict[object, dict[object, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for update in _with_decay_as_setting(updates):
        key = update.kind, update.rule, update.objective
        kinds[key][update.rate, update.rows_only, *update.settings.items()].append(update)
    optimizers: list[Optimizer] = []
    for groups in (list(groups.values()) for groups in kinds.values()):
        kind = groups[0][0].kind
        earlier = sum(other.first.kind == kind for other in optimizers)
        optimizers.append(Optimizer(kind + (str(earlier + 1) if earlier else ""), groups))
    return optimizers


def _with_decay_as_setting(updates: Sequence[Update]) -> Iterator[Update]:
    """Join rules that differ only in a weight decay, which often spares biases and norms."""
    change, decay = wildcards("change DECAY")
    joined: dict[Rule, tuple[Rule, float]] = {}
    for rule in dict.fromkeys(update.rule for update in updates if update.rule):
        for part in rule[-1][1].walk():
            if (found := match(change + decay * WEIGHT, part)) and found["DECAY"].value > 0:
                general, plain = (
                    tuple((name, rewrite(formula, {part: new}.get)) for name, formula in rule)
                    for new in (found["change"] + DECAY * WEIGHT, found["change"])
                )
                joined |= {plain: (general, 0.0), rule: (general, found["DECAY"].value)}
                break
    for update in updates:
        rule, rate = joined.get(update.rule, (update.rule, None))
        yield update if rate is None else replace(update, rule=rule, settings={DECAY.value: rate})


def misfits(updates: Sequence[Update], homes: Homes) -> Iterator[Update]:
    """The updates that cannot be made once variables are joined or cut into parameters."""
    owners = defaultdict(set)
    for variable, own in homes.items():
        for parameter in own:
            owners[parameter].add(variable)
    treatments = {update.variable: _treatment(update) for update in updates}
    for update in updates:
        parameters = homes.get(update.variable, ())
        sharing = set().union(*(owners[parameter] for parameter in parameters))
        formulas = [*dict(update.rule).values(), update.before, update.after, *update.stages]
        has_norm = any(isinstance(term, Term) and term.find("squares") for term in formulas)
        is_clipped_alone = any(isinstance(s, Clip) and s.norm.op != "total" for s in update.stages)
        is_unlike = any(treatments.get(other) != treatments[update.variable] for other in sharing)
        is_joined = len(sharing) > 1 and (has_norm or is_clipped_alone or is_unlike)
        if is_joined or (has_norm and len(parameters) > 1):
            yield update


def _treatment(u: Update) -> object:
    stages = tuple(map(_kind_of, u.stages))
    return u.kind, u.rate, u.settings, u.rule, u.objective, stages, u.before, u.after
