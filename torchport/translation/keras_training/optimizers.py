"""A stored optimizer as one of `torchport.optim.keras`, with its rate and its clipping."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from torchport.optim import TFOptimizer, keras
from torchport.translation.keras_training.conventions import Conventions
from torchport.translation.keras_training.entries import Entry, NotCarriedError, plain, read_entry
from torchport_compat import checks
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.keras_state import has_alternating_slots, optimizer_kind
from torchport_compat.graph import Graph
from torchport_compat.printing import listed

_CLIPS = {"clipnorm": "norm", "global_clipnorm": "global norm", "clipvalue": "value"}
_READ_APART = (
    *("class_name", "name", "lr", "learning_rate", "decay", *_CLIPS),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency"),
    *("is_legacy_optimizer", "jit_compile", "is_loss_scaled", "loss_scale_factor"),
)


class Clip(NamedTuple):
    """A limit on gradients.

    Attributes:
        kind: "norm" for each variable's, "global norm" or "value".
        by_lookup: Whether an embedding's gradient counts with a row for each lookup.
    """

    kind: str
    limit: float
    by_lookup: bool = True


class OptimizerPlan(NamedTuple):
    """How the weights are updated.

    Attributes:
        kind: Its class in `torchport.optim.keras`.
        settings: The arguments that differ from that class's defaults, but for the rate.
        rate: A number, or a schedule.
        decay: The rate is divided by `1 + decay * step`.
        clips: In order.
        updates_rows: Whether only those rows of an embedding change that were looked up.
        counts_lookups: Whether it squares each lookup's row before it adds them.
        average: The momentum of the weights' moving averages, if it keeps them.
        overwrite_every: How often the averages replace the weights.
    """

    kind: str
    settings: Mapping[str, Any]
    rate: float | Entry
    decay: float
    clips: tuple[Clip, ...]
    updates_rows: bool
    counts_lookups: bool
    average: float | None
    overwrite_every: int | None

    @property
    def slot_names(self) -> tuple[str, ...]:
        """Raises a ConfigError if a setting is out of its range."""
        made: TFOptimizer = getattr(keras, self.kind)([torch.zeros(0)], **self.settings)
        return made.slot_names


def defaults_of(kind: str) -> dict[str, Any]:
    """The arguments of a class of `torchport.optim.keras`, with their defaults."""
    _, *arguments = inspect.signature(getattr(keras, kind)).parameters.values()
    return {argument.name: argument.default for argument in arguments}


def trainable_tensors(graph: Graph) -> list[str]:
    """What the file calls the model's `trainable_weights`, in their order."""
    weights = graph.keras.weights if graph.keras else ()
    variables = (graph.variables[weight.variable] for weight in weights)
    return [str(variable.key) for variable in variables if variable.trainable]


def plan_optimizer(
    checkpoint: Checkpoint, version: Conventions, rate: float | None
) -> OptimizerPlan:
    """Read a file's optimizer. `rate` is the one among its state, if it has one there.

    Raises:
        NotCarriedError: If the optimizer, or one of its settings, has no counterpart.
    """
    stored = plain(checkpoint.keras_optimizer())
    if (kind := optimizer_kind(stored)) is None:
        raise NotCarriedError(
            f"the optimizer {str(stored.get('class_name'))[:80]!r} is none of "
            + listed(keras.__all__, 8)
        )
    defaults, is_new = defaults_of(kind), has_alternating_slots(checkpoint, stored)
    if unknown := Entry(kind, stored, kind).unknown_options({*defaults, *_READ_APART}):
        raise NotCarriedError(f"{kind} has {unknown[0][:80]}={str(stored[unknown[0]])[:80]}")
    stored |= {} if is_new else older_settings(kind, stored)
    settings = {key: value for key, value in stored.items() if key in defaults}
    given = stored.get("learning_rate", stored.get("lr", defaults["learning_rate"]))
    if isinstance(given, dict):
        schedule: float | Entry = read_entry(given)
    else:
        schedule = checks.number("The learning rate", given if rate is None else plain(rate))
    clips = _clips(stored, version, is_new)
    is_sparse = not is_new and not version.has_first_optimizers
    has_rule_for_rows = kind in ("Adadelta", "Adamax", "Nadam") or bool(settings.get("momentum"))
    # Keras 3 makes a gradient dense when it scales it by a global norm.
    is_dense = kind == "SGD" or any(clip.kind == "global norm" for clip in clips)
    uses_ema = bool(stored.get("use_ema"))
    return OptimizerPlan(
        kind,
        {k: v for k, v in settings.items() if k != "learning_rate" and v != defaults[k]},
        schedule,
        checks.number("decay", stored.get("decay") or 0, least=0),
        clips,
        updates_rows=is_sparse and has_rule_for_rows,
        counts_lookups=version.number >= (3, 0) and not is_dense,
        average=checks.number("ema_momentum", stored.get("ema_momentum")) if uses_ema else None,
        overwrite_every=checks.optional_count(
            "ema_overwrite_frequency", stored.get("ema_overwrite_frequency") if uses_ema else None
        ),
    )


def older_settings(kind: str, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that give the arithmetic of Keras before 2.11."""
    if kind == "Adagrad":
        first = stored.get("initial_accumulator_value", 0.0)
        return {"initial_accumulator_value": first, "epsilon_in_root": False}
    if kind == "RMSprop":
        return {"epsilon_in_root": bool(stored.get("momentum"))}
    if kind == "Nadam":
        # TensorFlow 2 stores it as `decay`, which for Nadam does not lower the rate.
        decay = stored.get("schedule_decay", stored.get("decay", 0.004))
        return {"schedule_decay": decay, "decay": 0.0}
    return {}


def _clips(stored: Mapping[str, Any], version: Conventions, is_new: bool) -> tuple[Clip, ...]:
    limits = {kind: checks.number(k, stored[k]) for k, kind in _CLIPS.items() if stored.get(k)}
    clips = [Clip(kind, limit) for kind, limit in limits.items() if limit > 0]
    if is_new:
        return tuple(clips[:1])
    if version.has_first_optimizers:
        return tuple(Clip("global norm", c.limit, False) if c.kind == "norm" else c for c in clips)
    if version.number >= (2, 4):
        clips.sort(key=lambda clip: clip.kind != "value")
    return tuple(clips)
