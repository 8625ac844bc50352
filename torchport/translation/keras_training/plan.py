"""What training a compiled Keras model does, as data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchport.optim.keras.moments import momentum_product
from torchport.translation.keras_training.conventions import Conventions
from torchport.translation.keras_training.entries import (
    ALLOW_MISSING,
    Entry,
    NotCarriedError,
    flattened,
    read_entry,
)
from torchport.translation.keras_training.optimizers import (
    OptimizerPlan,
    defaults_of,
    plan_optimizer,
    trainable_tensors,
)
from torchport.translation.keras_training.outputs import ScoredOutput, scored_outputs
from torchport.translation.keras_training.schedules import schedule_code
from torchport.translation.keras_training.weights import (
    NormLimit,
    join_penalties,
    read_constraint,
    read_regularizer,
)
from torchport.translation.pipeline import Translation
from torchport.translation.training.objectives import Penalty
from torchport_compat.checkpoint.keras_state import (
    KerasOptimizerState,
    has_alternating_slots,
    read_optimizer_state,
)
from torchport_compat.graph import Graph, Ref
from torchport_compat.printing import listed

OUTPUTS = "compute_outputs"


class Activity(NamedTuple):
    """The penalty `scale * sum(abs(tensor) ** power)` on what a layer gave."""

    tensor: Ref
    scale: float
    power: int


@dataclass(frozen=True)
class KerasTraining:
    """All that one step of a compiled model does.

    Attributes:
        version: The Keras whose arithmetic this is.
        optimizer: How the weights are updated.
        state: What the file holds of the optimizer.
        outputs: Those that have a loss.
        trained: The variables that are updated.
        frozen: The others that the file has as weights, such as batch statistics.
        penalties: The regularizers of variables.
        activities: The regularizers of layers' outputs.
        added: The tensors that were given to `add_loss`.
        constraints: For each constrained variable, its limit on norms, or None for `NonNeg`.
        slots: For each trained variable whose state was stored, the tensor of each slot.
        notes: What the user should know.
        warnings: What is left out, or cannot be as it was in Keras.
    """

    version: Conventions
    optimizer: OptimizerPlan
    state: KerasOptimizerState
    outputs: tuple[ScoredOutput, ...]
    trained: tuple[str, ...]
    frozen: tuple[str, ...]
    penalties: tuple[Penalty, ...]
    activities: tuple[Activity, ...]
    added: tuple[Ref, ...]
    constraints: Mapping[str, NormLimit | None]
    slots: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def step(self) -> int:
        return self.state.iterations or 0

    @property
    def updates(self) -> int:
        """How many updates the optimizer's arithmetic takes it to have made."""
        return self.step + self.version.counts_ahead

    @property
    def loss_tensors(self) -> list[Ref]:
        """The tensors that the loss is computed from."""
        scored = (output.formula.tensor for output in self.outputs)
        return [*scored, *(activity.tensor for activity in self.activities), *self.added]

    @property
    def results(self) -> tuple[Ref, ...]:
        """The tensors that a step must compute."""
        own = (
            ref
            for output in self.outputs
            for ref in (
                *(metric.formula.tensor for metric in output.metrics),
                output.formula.tensor,
                output.prediction.mask,
            )
        )
        return tuple(dict.fromkeys([*filter(None, own), *self.loss_tensors]))


def plan_training(graph: Graph, *, allow_missing: bool = False) -> KerasTraining:
    """Read what a compiled model's file says of its training.

    Raises:
        ConfigError: If a part of it has no counterpart.
    """
    info, checkpoint = graph.keras, graph.checkpoint
    assert info is not None
    assert checkpoint is not None
    text = checkpoint.keras_version() or "{}.{}".format(*info.version)
    stored = checkpoint.keras_optimizer()
    is_first = "name" not in stored and len(stored) > 1
    version = Conventions(info.version, text, is_first and info.version < (2, 4))
    variables = [graph.variables[weight.variable] for weight in info.weights]
    trainable = [variable.name for variable in variables if variable.trainable]
    state = read_optimizer_state(checkpoint, trainable_tensors(graph))
    optimizer = plan_optimizer(checkpoint, version, state.learning_rate)
    if isinstance(rate := optimizer.rate, Entry) and not (schedule_code(rate) or allow_missing):
        raise NotCarriedError(f"the schedule {rate.kind[:80]!r} has no translation", ALLOW_MISSING)

    counted = [w for w in info.weights if version.penalizes_frozen or w.variable in trainable]
    terms = {w.variable: read_regularizer(w.regularizer, w.variable) for w in counted}
    plan = KerasTraining(
        version,
        optimizer,
        state,
        tuple(scored_outputs(graph, version, allow_missing=allow_missing)),
        trained=tuple(trainable),
        frozen=tuple(variable.name for variable in variables if not variable.trainable),
        penalties=join_penalties(terms),
        activities=tuple(
            Activity(tensor, *term)
            for tensor, regularizer in info.activities
            for term in read_regularizer(regularizer, tensor.node)
        ),
        added=info.losses,
        constraints={
            name: read_constraint(limit, name, len(graph.variables[name].shape or ()))
            for name, _, limit in info.weights
            if limit is not None and name in trainable
        },
    )
    if not trainable or not plan.loss_tensors:
        raise NotCarriedError(f"the model has no {'loss' if trainable else 'trainable weights'}")
    vectors = [ref.node for ref in info.losses if graph.spec(ref).shape]
    if vectors and version.sums_vector_losses:
        raise NotCarriedError(f"`add_loss` was given {vectors[0]!r}, which is not one number")
    plan = _with_slots(plan, graph)
    if not allow_missing:
        plan = _without_missing_metrics(plan)
    if optimizer.kind == "Nadam" and state.momentum_product is None:
        is_eager = (info.compiled or {}).get("run_eagerly")
        is_traced = has_alternating_slots(checkpoint, stored) and not is_eager
        plan = _with_momentum_product(plan, len(trainable) if is_traced else 1)
    return replace(plan, notes=tuple(_notes(plan, graph)))


def for_network(plan: KerasTraining, translation: Translation) -> KerasTraining:
    """`plan` without the variables that the network lacks, because no output reads them."""
    _refuse_joined(plan, translation)
    held = translation.homes
    return replace(
        plan,
        trained=tuple(name for name in plan.trained if name in held),
        constraints={name: own for name, own in plan.constraints.items() if name in held},
        slots={name: own for name, own in plan.slots.items() if name in held},
    )


def _refuse_joined(plan: KerasTraining, translation: Translation) -> None:
    """Penalties, clipping and freezing go by variable, so no parameter may hold two."""
    owners: dict[str, str] = {}
    for variable, matches in translation.homes.items():
        for match in matches:
            other = owners.setdefault(match.parameter, variable)
            if other != variable and not {variable, other}.isdisjoint(plan.trained):
                raise NotCarriedError(f"{match.parameter} holds both {other} and {variable}")


def _with_slots(plan: KerasTraining, graph: Graph) -> KerasTraining:
    optimizer, stored = plan.optimizer, plan.state.slots or {}
    wanted = set(optimizer.slot_names)
    found = {name: stored.get(str(graph.variables[name].key), {}) for name in plan.trained}
    plan = replace(plan, slots={name: own for name, own in found.items() if own.keys() >= wanted})
    if not plan.slots and plan.state.is_stored and plan.state.iterations != 0:
        warning = (
            "The optimizer's state does not fit the trainable weights, so its slots start anew. "
            "That happens when layers are frozen or unfrozen after `compile`."
        )
        return replace(plan, warnings=(*plan.warnings, warning))
    return plan


def _without_missing_metrics(plan: KerasTraining) -> KerasTraining:
    """A metric does not change training, so one that is unknown need not stop it."""
    missing = [repr(m.kind[:80]) for output in plan.outputs for m in output.metrics if m.is_missing]
    if not missing:
        return plan
    outputs = (
        output._replace(metrics=tuple(m for m in output.metrics if not m.is_missing))
        for output in plan.outputs
    )
    warning = (
        f"training.py leaves out the metrics that have no translation: {listed(missing, 10)}. "
        "With --allow-missing it has a function for you to write in place of each."
    )
    return replace(plan, outputs=tuple(outputs), warnings=(*plan.warnings, warning))


def _with_momentum_product(plan: KerasTraining, repeats: int) -> KerasTraining:
    """Under `tf.function`, Keras 2.11 to 2.15 multiply it once for each variable in every step."""
    settings = {**defaults_of("Nadam"), **plan.optimizer.settings}
    skipped = momentum_product(settings, plan.updates - plan.step) or 1.0
    product = (momentum_product(settings, plan.updates) / skipped) ** repeats
    plan = replace(plan, state=plan.state._replace(momentum_product=product))
    if repeats > 1 and product > 1e-3:
        warning = (
            "This Keras's Nadam ended the warm-up of its momentum early, by a defect, so the "
            "first few updates will differ from Keras's."
        )
        return replace(plan, warnings=(*plan.warnings, warning))
    return plan


def _notes(plan: KerasTraining, graph: Graph) -> Iterator[str]:
    assert graph.checkpoint is not None
    stored, optimizer = graph.checkpoint.keras_optimizer(), plan.optimizer
    if plan.state.iterations is None and plan.state.slots:
        yield f"This Keras stored no step for {optimizer.kind}, so the count starts at 0."
    if plan.slots and (unsaved := [name for name in plan.trained if name not in plan.slots]):
        yield f"The file has no slots for {listed(unsaved, 2)}, so they start anew."
    if not plan.state.is_stored:
        yield "The file holds no state of the optimizer, so it starts anew, at step 0."
    if len(stored) == 1 and plan.state.learning_rate is None:
        yield (
            f"The file has {optimizer.kind} only by name, so its rate is the default. If a "
            "callback changed it, set it in training.py."
        )
    if stored.get("is_loss_scaled"):
        yield 'The loss is not scaled. To train in float16, give the Trainer precision="16-mixed".'
    if optimizer.settings.get("weight_decay") or optimizer.kind == "AdamW":
        yield "All weights decay: the file does not say whether the program excluded any."
    if optimizer.clips and plan.version.text == "2.2.4-tf":
        yield (
            "TensorFlow 1.15 clipped the gradients. If the run used 2.0 or 2.1, whose `fit` could "
            "ignore that setting, check whether training.py should."
        )
    if optimizer.average is not None:
        yield (
            "Keras copied the moving averages over the weights at the end of each `fit`. Here they "
            "stay in the module's `averaged`."
        )
    for output in plan.outputs:
        is_logits = output.formula.tensor != output.prediction.tensor
        is_binary = "binary" in output.kind.lower()
        if is_logits and is_binary != (output.prediction.activation == "sigmoid"):
            yield (
                f"The loss of {output.prediction.name} is {output.kind} of the logits, and ignores "
                f"its {output.prediction.activation}, as it did in Keras."
                + " TensorFlow 2.3, which wrote this version too, did not."
                * (plan.version.text == "2.4.0")
            )
    losses = map(read_entry, flattened((graph.checkpoint.keras_compile_config() or {}).get("loss")))
    if any(
        loss.kind == "Huber" and loss.options and "delta" not in loss.options for loss in losses
    ):
        yield "This Keras did not store Huber's delta, so it is 1. If the run had another, set it."
    if len({output.reduction == "sum" for output in plan.outputs}) > 1:
        yield (
            "Some losses are sums and some are means, so several processes or accumulated batches "
            "do not give the gradient of the joined batch."
        )
