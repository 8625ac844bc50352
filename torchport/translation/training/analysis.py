"""From a training op to a `Training`: every write under it is accounted for, or refused."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchport.translation.reach import downstream, skip_identities
from torchport.translation.training.execution import Execution, Write, is_apply, is_write
from torchport.translation.training.gradients import Gradients, reduction
from torchport.translation.training.plan import Average, Clip, Training, TrainingError, Update
from torchport.translation.training.scalars import Scalars
from torchport.translation.training.terms import Term, const, matches, wildcards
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
    run = Execution(graph, op, gradients, inputs, fixed or {})
    scalars = Scalars(graph, run.writes)
    reader = UpdateReader(graph, run, scalars)
    found = [u for name in run.writes if (u := reader.read(name)) is not None]
    if not found:
        others = listed([repr(name) for name in training_ops(graph)]) or "none"
        raise ConfigError(printable(f"{op!r} trains no variable. The training ops are: {others}."))
    updates = _with_objectives(graph, gradients, found, reader.mixtures)
    _check_norms(updates)

    trained = {update.variable for update in updates}
    averages = tuple(_averages(graph, run.writes, scalars, trained))
    known = trained | scalars.advancing | {average.average for average in averages}
    known.update(slot for update in updates for slot in update.slots.values())
    others = {name: own[-1] for name, own in run.writes.items() if own and name not in known}
    for write in others.values():
        if write.value.find("gradient", "applied") or is_apply(write.node.op):
            raise TrainingError(write.node, "stores a gradient that no update of this op reads")

    training = Training(op, scalars.step, updates, averages=averages)
    losses = training.losses
    forward = graph.needed([ref.node for ref in losses], [*inputs, *(fixed or ())])
    for update in updates:
        if update.node.name in forward:
            raise TrainingError(
                update.node, "runs before a loss is computed", "Choose one of its parts as the op."
            )
    sources = {n for n in forward if graph.nodes[n].op.startswith(("Placeh", "Iterator", "Queue"))}
    data = downstream(graph, sources | {ref.node for ref in inputs})
    reported = loss and skip_identities(graph, loss)
    is_minimized = training.objectives == (((1.0, reported),),)
    is_summed = all(reduction(graph, ref, data) == "sum" for ref in losses)
    trainable = [
        n for n, variable in graph.variables.items() if variable.trainable and n in forward
    ]
    return replace(
        training,
        reported=None if is_minimized else reported,
        reduction="sum" if is_summed else "mean",
        scalar_losses=frozenset(
            ref for ref in (*training.losses, reported) if ref and graph.spec(ref).shape == ()
        ),
        counters={n: scalars.close(Term("variable", value=n)) for n in sorted(scalars.advancing)},
        frozen=tuple(name for name in trainable if name not in trained),
        others={name: write.node for name, write in others.items()},
        notes=tuple(
            f"This op does not change the variable {name}, so it stays at {value:.6g}."
            for name, value in scalars.constant.items()
            if name in reader.read_by_rates or isinstance(value, int)
        ),
    )


def _with_objectives(
    graph: Graph,
    gradients: Gradients,
    updates: Sequence[Update],
    mixtures: Mapping[str, Mapping[Term, float]],
) -> tuple[Update, ...]:
    trained: dict[str, list[Update]] = defaultdict(list)
    for update in updates:
        for raw in mixtures[update.variable]:
            trained[gradients.scope_of(raw.value.node)].append(update)
    losses = {}
    for scope, own in trained.items():
        losses[scope] = gradients.losses(scope, [update.variable for update in own])
        read = graph.needed([ref.node for ref in losses[scope]], controls=False)
        if stranger := next((update for update in own if update.variable not in read), None):
            raise TrainingError(stranger.node, "applies the gradient of another variable")
    return tuple(
        replace(
            update,
            objective=tuple(
                (factor, loss)
                for raw, factor in mixtures[update.variable].items()
                for loss in losses[gradients.scope_of(raw.value.node)]
            ),
        )
        for update in updates
    )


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
                if is_mean and share.is_scalar and not share.find("input", "squares", "total"):
                    yield Average(followed[found["x"]], name, share, own[-1].node)
                    break
