"""From a training op to a `Training`: every write under it is accounted for, or refused."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from torchport.translation.reach import downstream, skip_identities
from torchport.translation.training.execution import Execution, Write, is_apply, is_write
from torchport.translation.training.gradients import Gradients, reduction
from torchport.translation.training.objectives import Objective, Part, split_objective
from torchport.translation.training.plan import Average, Clip, Training, TrainingError, Update
from torchport.translation.training.scalars import Scalars
from torchport.translation.training.state import (
    notes_on_updates_left_out,
    possible_changes,
    writes_elsewhere,
)
from torchport.translation.training.terms import GRAD, Term, const, matches, wildcards
from torchport.translation.training.updates import UpdateReader
from torchport_compat.errors import ConfigError, printable
from torchport_compat.graph import Graph, Ref
from torchport_compat.printing import listed

_GROUPING = ("NoOp", "Identity", "Const", "Merge")


def training_ops(graph: Graph) -> list[str]:
    """The outermost ops that update variables from gradients."""
    gradients = Gradients(graph)
    derived: set[str] = set()  # from a gradient
    updating: dict[str, None] = {}
    inner: set[str] = set()
    for name, node in graph.nodes.items():
        sources = [ref.node for ref in node.inputs]
        if gradients.holds(name) or not derived.isdisjoint(sources):
            derived.add(name)
        held = [source for source in (*sources, *node.controls) if source in updating]
        if held or (name in derived and is_write(node.op) and not gradients.holds(name)):
            updating[name] = None
    candidates = [n for n in updating if (op := graph.nodes[n].op) in _GROUPING or is_write(op)]
    for name in reversed(candidates):
        if name not in inner:
            inner |= graph.needed([name]) - {name}
    return [name for name in candidates if name not in inner]


def analyse(
    graph: Graph,
    op: str,
    *,
    loss: Ref | None = None,
    inputs: Collection[Ref] = (),
    fixed: Mapping[Ref, Any] | None = None,
) -> Training:
    """Work out what running `op` does.

    Args:
        graph: A graph with its checkpoint.
        op: The training op.
        loss: The tensor to report as the loss. By default, what is minimized.
        inputs: The tensors that are fed, besides placeholders.
        fixed: The tensors that are replaced by constants.

    Raises:
        ConfigError: If the op trains nothing, or does something that has no counterpart.
    """
    gradients = Gradients(graph)
    given = {*inputs, *(fixed or ())}
    run = Execution(graph, op, gradients, inputs, fixed or {})
    scalars = Scalars(graph, run, given.difference(inputs))
    reader = UpdateReader(graph, run, scalars, gradients)
    found = [u for name in run.writes if (u := reader.read(name)) is not None]
    if not found:
        ops = listed([repr(name) for name in training_ops(graph)]) or "none"
        raise ConfigError(printable(f"{op!r} trains no variable. The training ops are: {ops}."))
    updates = _with_objectives(graph, gradients, found, reader.mixtures, given)

    trained = {update.variable for update in updates}
    averages = tuple(_averages(graph, run.writes, scalars, trained))
    known = trained | scalars.advancing | {average.average for average in averages}
    known.update(slot for update in updates for slot in update.slots.values())
    others = {name: own[-1] for name, own in run.writes.items() if own and name not in known}
    _check_others(graph, gradients, others, run)
    _check_norms(updates)

    training = Training(op, scalars.step, updates)
    losses = training.losses
    forward = graph.needed([ref.node for ref in losses], given)
    for update in updates:
        if update.node.name in forward:
            raise TrainingError(
                update.node, "runs before a loss is computed", "Choose one of its parts as the op."
            )
    sources = {n for n in forward if graph.nodes[n].op.startswith(("Placeh", "Iterator", "Queue"))}
    data = downstream(graph, sources | {ref.node for ref in inputs})
    sizes = {s[0] for ref in (*map(Ref, sources), *inputs) if (s := graph.spec(ref).shape) and s[0]}

    def is_summed(*objectives: Objective) -> bool:
        refs = (part.direction or part.tensor for own in objectives for part in own.parts)
        return all(reduction(graph, ref, data, sizes) == "sum" for ref in refs)

    reported = loss and split_objective(graph, [Part(1.0, skip_identities(graph, loss))], given)
    unwritten = (n for n in graph.variables if n in forward and not run.writes.get(n))
    averages = tuple(
        a._replace(when="first") if a.when == "before" and a.node.name in forward else a
        for a in averages
    )
    first = {average.node.name for average in averages if average.when == "first"}
    late = [name for name, write in others.items() if write.node.name not in forward]
    written = (write.node.name for name in known for write in run.writes.get(name, ()))
    return replace(
        training,
        reported=None if training.objectives == (reported,) else reported,
        reduction="sum" if is_summed(*training.objectives) else "mean",
        reports_sum=is_summed(*([reported] if reported else training.objectives)),
        counters={n: scalars.close(Term("variable", value=n)) for n in sorted(scalars.advancing)},
        frozen=tuple(name for name in unwritten if graph.variables[name].trainable),
        others={name: write.node for name, write in others.items()},
        possible_changes=dict(possible_changes(graph, run, late)),
        averages=averages,
        elsewhere=writes_elsewhere(graph, run, gradients, forward),
        carried=frozenset(written).difference(forward - first),
        notes=(
            *(
                f"This op does not change the variable {name}, so it stays at {value:.6g}."
                for name, value in scalars.constant.items()
                if name in reader.read_by_rates or isinstance(value, int)
            ),
            *notes_on_updates_left_out(graph, run),
        ),
    )


def _with_objectives(
    graph: Graph,
    gradients: Gradients,
    updates: Sequence[Update],
    mixtures: Mapping[str, Mapping[Term, float]],
    given: Collection[Ref],
) -> tuple[Update, ...]:
    trained: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        for raw in mixtures[update.variable]:
            trained[gradients.scope_of(raw.value.node)].append(update)
    losses = {}
    for scope, own in trained.items():
        losses[scope] = gradients.losses(scope, [update.variable for update in own])
        read = graph.needed([part.tensor.node for part in losses[scope]], controls=False)
        if stranger := next((update for update in own if update.variable not in read), None):
            raise TrainingError(stranger.node, "applies the gradient of another variable")

    @cache
    def objective(*parts: Part) -> Objective:
        return split_objective(graph, parts, given)

    def parts_of(update: Update) -> Iterator[Part]:
        for raw, factor in mixtures[update.variable].items():
            for part in losses[gradients.scope_of(raw.value.node)]:
                yield part._replace(factor=factor)

    return _without_loss_scale([replace(u, objective=objective(*parts_of(u))) for u in updates])


def _without_loss_scale(updates: Sequence[Update]) -> tuple[Update, ...]:
    """Mixed precision multiplied the loss by a number, and divided the gradients by it again."""
    objective = updates[0].objective
    scale = objective.parts[0].factor
    undone = [(GRAD / scale,), (GRAD * (1 / scale),)] if scale else []
    if any(update.objective != objective or update.stages[:1] not in undone for update in updates):
        return tuple(updates)
    plain = objective.scaled(1 / scale)
    return tuple(replace(update, objective=plain, stages=update.stages[1:]) for update in updates)


def _check_others(
    graph: Graph, gradients: Gradients, others: Mapping[str, Write], run: Execution
) -> None:
    derived = downstream(graph, filter(gradients.holds, graph.nodes))
    for name, write in others.items():
        is_weight = name in graph.variables and graph.variables[name].trainable
        if is_weight and write.value.op == "opaque" and write.node.name in derived:
            why = "under a condition" if run.is_guarded(write.node.name) else "by no known rule"
            raise TrainingError(write.node, f"updates {name!r} {why}")
        if write.value.find("gradient", "applied") or is_apply(write.node.op):
            raise TrainingError(write.node, "stores a gradient that no update of this op reads")


def _check_norms(updates: Sequence[Update]) -> None:
    clips = [(u, stage) for u in updates for stage in u.stages if isinstance(stage, Clip)]
    counts = Counter(clip.norm for _, clip in clips)
    for update, clip in clips:
        if clip.norm.op == "total" and counts[clip.norm] != len(clip.norm.value):
            raise TrainingError(
                update.node, "is clipped by the norm of gradients that are not applied"
            )


def _averages(
    graph: Graph, writes: Mapping[str, Sequence[Write]], scalars: Scalars, trained: Collection[str]
) -> Iterator[Average]:
    followed = {Term("variable", value=name): name for name in graph.variables}
    followed |= {own[-1].value: name for name, own in writes.items() if own}
    x, c, d = wildcards("x c DECAY")
    for name, own in writes.items():
        average = Term("variable", value=name)
        patterns = [average - (average - x) * c, average + (x - average) * c]
        patterns.append(average * d + x * c)
        if not own or name in trained:
            continue
        for found in (found for pattern in patterns for found in matches(pattern, own[-1].value)):
            if found["x"] in followed:
                share = scalars.close(found["c"])
                is_mean = "DECAY" not in found or found["DECAY"] + share == const(1)
                if (
                    is_mean
                    and share.is_scalar
                    and not share.find("input", "squares", "total", "computed")
                ):
                    variable = followed[found["x"]]
                    is_before = found["x"].op == "variable" and variable in trained
                    yield Average(
                        variable, name, share, own[-1].node, ("after", "before")[is_before]
                    )
                    break
