"""What a run's files say of its training, where the user's optimizer lacks it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from torchport.migrate.slots import slot_layout
from torchport.nn import regularization_loss
from torchport.optim import TFOptimizer
from torchport.optim.keras.base import KerasOptimizer
from torchport_compat.graph import Graph
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.printing import listed

if TYPE_CHECKING:
    from torchport.translation.training.plan import Update

_TORCH_SETTINGS = {"eps": "epsilon", "nesterov": "use_nesterov", "alpha": "decay"}
_KERAS_SETTINGS = {"beta_1": "beta1", "beta_2": "beta2", "nesterov": "use_nesterov"}
_KERAS_CLIPS = {
    "clipnorm": "each to a norm of",
    "global_clipnorm": "to a global norm of",
    "clipvalue": "by value to",
}
_CLIP_TOO = (
    "The optimizer does not, so your training loop must, or the run will leave the original's "
    "loss curve."
)


def differing_settings(
    optimizer: Optimizer, group: Mapping[str, Any], recorded: Mapping[str, Any]
) -> Iterator[str]:
    """`recorded` holds numbers, under the names that `torchport.optim` has for them."""
    label, ours = type(optimizer).__name__, dict(group)
    if not isinstance(optimizer, TFOptimizer):
        ours |= {theirs: group[key] for key, theirs in _TORCH_SETTINGS.items() if key in group}
        ours |= dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    for key, value in recorded.items():
        if key in ours and not math.isclose(float(ours[key]), value, rel_tol=1e-5):
            setting = "learning rate" if key == "lr" else key
            shown = value if isinstance(value, bool) else f"{value:.6g}"
            yield f"{label}'s {setting} is {ours[key]}, but TensorFlow's was {shown}."


def keras_problems(
    settings: Mapping[str, Any],
    layers: Mapping[str, Mapping[str, Any]],
    module: nn.Module,
    optimizer: Optimizer,
) -> Iterator[str]:
    """`settings` are those of Keras's optimizer, and `layers` those of each layer by name."""
    group, family = optimizer.param_groups[0], settings.get("family")
    ours = slot_layout(optimizer, group).family
    numbers = {k: v for k, v in settings.items() if isinstance(v, int | float)}
    if family == "SGD" and not isinstance(optimizer, KerasOptimizer):
        family = "Momentum" if numbers.get("momentum") else "GradientDescent"
    if family not in (None, ours):
        yield f"The optimizer is {type(optimizer).__name__}, but Keras's was {settings['family']}."
    elif isinstance(optimizer, KerasOptimizer):
        yield from differing_settings(optimizer, group, numbers)
    else:
        shared = ("lr", "momentum", "epsilon", "rho", *_KERAS_SETTINGS)
        recorded = {_KERAS_SETTINGS.get(key, key): numbers[key] for key in shared if key in numbers}
        yield from differing_settings(optimizer, group, recorded)
    if isinstance(settings.get("lr"), dict) or numbers.get("decay"):
        yield "Keras's learning rate followed a schedule. Give the optimizer the same schedule."
    for key in ("weight_decay", "amsgrad"):
        if numbers.get(key) and not group.get(key) and not isinstance(optimizer, KerasOptimizer):
            yield f"Keras's optimizer had {key}={numbers[key]:g}, and this one has none."
    for key, how in _KERAS_CLIPS.items():
        if numbers.get(key):
            yield f"Keras clipped the gradients {how} {numbers[key]:g}. {_CLIP_TOO}"
    tables = [name for name, layer in layers.items() if layer.get("class_name") == "Embedding"]
    if tables and "loss_scale_factor" in settings and settings.get("family") != "SGD":
        yield (
            f"Keras 3 squared the gradient of each lookup in {listed(tables)} before it added "
            "those of one word. To follow it, call `count_lookups` of a torchport.optim.keras "
            "optimizer before each step."
        )
    penalized = [
        name
        for name, layer in layers.items()
        if any(value for key, value in layer.items() if key.endswith("_regularizer"))
    ]
    yield from _penalty_problems(sorted(penalized), module, [optimizer])


def graph_problems(
    graph: Graph, plan: MappingPlan, module: nn.Module, optimizers: Sequence[Optimizer], step: int
) -> Iterator[str]:
    """What a graph's training ops do and the optimizers do not, as the translator reads them.

    Raises:
        TorchportError: If the translator cannot read a training op.
    """
    from torchport.translation.training.analysis import analyse, training_ops
    from torchport.translation.training.plan import Clip

    parameters = dict(module.named_parameters())
    held = {match.variable: parameters.get(match.parameter) for match in plan.matches}
    found = [update for op in training_ops(graph) for update in analyse(graph, op).updates]
    updates = [update for update in found if graph.variables[update.variable].key in held]
    counts = Counter(update.variable for update in updates)
    for optimizer in optimizers:
        for group in _groups_at(optimizer, step):
            members = set(map(id, group["params"]))
            for update in (update for update in updates if counts[update.variable] == 1):
                if id(held[str(graph.variables[update.variable].key)]) in members:
                    yield from _update_problems(update, optimizer, group, step)
    stages = [stage for update in updates for stage in update.stages]
    if limits := sorted({stage.limit for stage in stages if isinstance(stage, Clip)}):
        norms = listed([f"{limit:g}" for limit in limits])
        yield f"TensorFlow clipped the gradients to a norm of {norms}. {_CLIP_TOO}"
    if not all(isinstance(stage, Clip) for stage in stages):
        yield (
            "TensorFlow clipped the gradients by value, or changed them in another way. "
            f"{_CLIP_TOO}"
        )
    penalties = {penalty: None for update in updates for penalty in update.objective.penalties}
    penalized = dict.fromkeys(name for penalty in penalties for name in penalty.variables)
    yield from _penalty_problems(list(penalized), module, optimizers)


def _groups_at(optimizer: Any, step: int) -> list[dict[str, Any]]:
    """Copies of an optimizer's groups, with the rates that its schedules give at `step`."""
    now = optimizer.param_groups[0].get("global_step")
    if now is None or not hasattr(optimizer, "set_global_step"):
        return list(map(dict, optimizer.param_groups))
    optimizer.set_global_step(step)
    try:
        return list(map(dict, optimizer.param_groups))
    finally:
        optimizer.set_global_step(now)


def _update_problems(
    update: "Update", optimizer: Optimizer, group: Mapping[str, Any], step: int
) -> Iterator[str]:
    from torchport.translation.training.terms import STEP, evaluate

    rate = evaluate(update.rate, {STEP: step})  # NaN if it was fed
    if math.isfinite(rate) and "initial_lr" not in group:  # which marks a scheduler's group
        yield from differing_settings(optimizer, group, {"lr": rate})
    if update.kind == "Nadam":
        yield f"The optimizer is {type(optimizer).__name__}, but TensorFlow's was Nadam."
    if (update.before or update.after) and not group.get("weight_decay"):
        yield (
            "TensorFlow's step also decayed or constrained the weights. The optimizer does not, "
            "so your training loop must."
        )


def _penalty_problems(
    names: Sequence[str], module: nn.Module, optimizers: Sequence[Optimizer]
) -> Iterator[str]:
    decays = any(group.get("weight_decay") for item in optimizers for group in item.param_groups)
    if names and not decays and regularization_loss(module) is None:
        yield (
            f"TensorFlow's loss has regularizers on {listed(names)}, and the module has none. Add "
            "them with torchport.nn.add_regularizers, unless your loss has the penalties."
        )
