"""Warnings that a run will not go the way its owner may expect."""

import warnings
from collections.abc import Mapping

from torchport.recipes.divergence import Pair
from torchport.recipes.schedule import Schedule
from torchport_compat.errors import TorchportWarning
from torchport_compat.printing import listed
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.modifiers import (
    ALL,
    ALL_PRUNABLE,
    Distillation,
    MagnitudePruning,
    RankedPruning,
    Rate,
)
from torchport_compat.recipes.quantization import Quantization


def warn_of_leaving_tensorflow(schedule: Schedule, step: int, old_rate: float | None) -> None:
    """Say where the run will leave the course that TensorFlow would have followed.

    Args:
        old_rate: The optimizer's own rate, or None if the recipe leaves it alone.
    """
    recipe = schedule.recipe
    if old_rate is not None:
        rate = schedule.learning_rate(step)
        now = "" if rate is None else f" It is {rate:g} at step {step}."
        _warn(
            f"{recipe.of_type(Rate)[0].where}: the recipe's learning rate now takes effect.{now} "
            f"SparseML's Estimator ignored it and used the optimizer's ({old_rate:g}). "
            "To stay on that run's loss curve, pass keep_learning_rate=True."
        )
    if any(pruner.layout == "pytorch" for pruner in recipe.of_type(MagnitudePruning)):
        _warn(
            f"{recipe.source} is read by the rules of SparseML's PyTorch side "
            f"({recipe.side_reason}), so its masks will differ from those that this TensorFlow "
            "run would have had. For the same masks, use load_recipe(..., side='tensorflow')."
        )


def warn_of_joined_variables(pruner: RankedPruning, names: list[str]) -> None:
    _warn(
        f"{pruner.where}: {', '.join(names)} hold several TensorFlow variables each. These are "
        "ranked together here, so their masks will differ from the original's."
    )


def warn_of_computed_weights(recipe: Recipe, layers: list[str]) -> None:
    """Say which layers a pruner of everything will leave dense."""
    patterns = [p for pruner in recipe.pruners for p in pruner.params]
    everything = [p for p in patterns if p.text in (ALL, ALL_PRUNABLE)]
    if layers and everything:
        _warn(
            f"{everything[0].where}: {everything[0].text} leaves out {', '.join(layers)}, whose "
            "weights are computed from other parameters. To prune those, name them in `params`."
        )


def warn_of_float_weights(modifier: Quantization, names: list[str]) -> None:
    if names:
        _warn(
            f"{modifier.where}: {listed(names)} will stay float. As in SparseML, only the weights "
            "of convolutions, linear layers and embeddings are quantized."
        )


def warn_of_idle_weights(modifier: Quantization, names: list[str]) -> None:
    if names:
        _warn(
            f"{modifier.where}: {listed(names)} stayed float, since no quantized step has called "
            "their layers. A weight is rounded only in its own layer's forward."
        )


def warn_of_probabilities(modifier: Distillation, pairs: Mapping[str, Pair]) -> None:
    for name, (_, taught) in pairs.items():
        if taught.shape[-1] > 1 and taught.min() >= 0 and (taught.sum(-1) - 1).abs().max() < 1e-2:
            _warn(
                f"{modifier.where}: the output {name!r} looks like probabilities, and distillation "
                "takes it for logits, which teaches little. Give it from before the softmax."
            )


def warn_of_few_gradients(pruner: RankedPruning, taken: int, wanted: int) -> None:
    _warn(
        f"{pruner.where}: the data gave only {taken} of the {wanted} gradients that this pruner "
        "asks for. Lower num_grads, or its batch_size."
    )


def warn_of_last_update(pruner: RankedPruning) -> None:
    _warn(
        f"{pruner.where}: training stopped one step before this pruner's last update, short of "
        f"{pruner.final_sparsity:g} sparsity. Train for longer, or end the run with an "
        "EpochRangeModifier."
    )


def warn_of_spawned_quantization() -> None:
    _warn(
        "This strategy trains in other processes, and brings only the float weights back to this "
        "module. For the quantized model, load a checkpoint with restore_quantizers."
    )


def warn_of_scheduler() -> None:
    _warn(
        "The recipe's learning rate overrides the module's scheduler. "
        "To keep the scheduler's, pass keep_learning_rate=True."
    )


def warn_of_end(schedule: Schedule, step: int) -> None:
    _warn(
        f"{schedule.recipe.source} ends at step {schedule.last_step}, and the run is at step "
        f"{step}, so nothing is trained. To continue, raise the end_epoch of its epoch range."
    )


def _warn(message: str) -> None:
    warnings.warn(message, TorchportWarning, stacklevel=3)
