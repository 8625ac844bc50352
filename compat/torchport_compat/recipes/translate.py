"""Each supported SparseML modifier, as native ones."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchport_compat.errors import ConfigError
from torchport_compat.recipes import fields
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.modifiers import (
    ALL,
    ALL_PRUNABLE,
    ConstantPruning,
    ConstantRate,
    CosineRestartsRate,
    CurveRate,
    Distillation,
    EpochRange,
    Group,
    MagnitudePruning,
    MilestoneRate,
    Modifier,
    Pattern,
    Rate,
    Side,
    StepRate,
    Trainable,
    WeightDecay,
)
from torchport_compat.recipes.reading import Dialect, read_modifier
from torchport_compat.recipes.sides import PRUNING_RULES, read_mask_type
from torchport_compat.recipes.translate_quantization import translate_quantization

_SCHEDULERS: dict[str, tuple[Callable[..., Rate], str]] = {
    "StepLR": (StepRate, "step_size gamma"),
    "MultiStepLR": (MilestoneRate, "milestones gamma"),
    "ExponentialLR": (partial(StepRate, step_size=1.0), "gamma"),
    "CosineAnnealingWarmRestarts": (CosineRestartsRate, "lr_min cycle_epochs"),
}


def _epoch_range(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    yield EpochRange(**read_modifier(entry, "end_epoch", "start_epoch"))


def _set_learning_rate(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    yield ConstantRate(
        **read_modifier(entry, "learning_rate", "start_epoch param_groups", "end_epoch")
    )


def _learning_rate(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(
        entry,
        "lr_class lr_kwargs init_lr",
        "start_epoch end_epoch",
        "update_frequency",
        lr_class=fields.choice(*_SCHEDULERS),
        lr_kwargs=fields.mapping,
    )
    name = values.pop("lr_class")
    kind, keys = _SCHEDULERS[name]
    arguments = fields.read_fields(values.pop("lr_kwargs"), f"lr_kwargs of {name}", keys.split())
    yield kind(**values, **arguments)


def _learning_rate_function(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(
        entry,
        "lr_func init_lr final_lr end_epoch",
        "start_epoch cycle_epochs param_groups",
        "update_frequency",
        **fields.CURVE_READERS,
    )
    if values["lr_func"] != "cyclic_linear":
        values.pop("cycle_epochs", None)
    yield CurveRate(**values)


def _set_weight_decay(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    yield WeightDecay(
        **read_modifier(entry, "weight_decay", "start_epoch param_groups", "end_epoch")
    )


def _trainable_params(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    yield Trainable(
        **read_modifier(entry, "params trainable", "params_strict start_epoch end_epoch")
    )


def _distillation(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(
        entry,
        "",
        "start_epoch end_epoch hardness temperature distill_output_keys teacher_input_keys",
        "update_frequency",
        distill_output_keys=fields.READERS["output_keys"],
    )
    yield Distillation(output_keys=values.pop("distill_output_keys", None), **values)


def _constant_pruning(entry: Entry, dialect: Dialect) -> Iterator[Modifier]:
    values = read_modifier(entry, "params", "start_epoch end_epoch", "update_frequency")
    yield ConstantPruning(params=_prunable(values.pop("params"), dialect.side), **values)


def _magnitude_pruning(entry: Entry, dialect: Dialect, **implied: bool) -> Iterator[Modifier]:
    side = dialect.side
    values = read_modifier(
        entry,
        "init_sparsity final_sparsity start_epoch end_epoch update_frequency",
        "params inter_func mask_type leave_enabled global_sparsity",
        "phased score_type",
        params=lambda value: fields.patterns(value) if value else (),
        final_sparsity=lambda value: value if isinstance(value, Entry) else fields.fraction(value),
        mask_type=partial(read_mask_type, side=side),
        score_type=fields.choice("magnitude"),
        phased=_never_phased,
    )
    values["group"] = values.pop("mask_type", Group())
    values = PRUNING_RULES[side] | implied | values
    params, final = values.pop("params", ()), values.pop("final_sparsity")
    if not isinstance(final, Entry):
        if not params:
            raise ConfigError(
                f"{entry.places.get('params', entry.where)}: this pruner has no params. List the "
                f"parameters to prune, or write `params: {ALL_PRUNABLE}`."
            )
        targets = [(final, params)]
    elif params or values.get("global_sparsity") or not final:
        raise ConfigError(
            f"{entry.places['final_sparsity']}: a table of sparsities names the parameters for "
            "each, layer by layer. Fill it, leave `params` empty, and do not prune globally."
        )
    else:
        targets = [_table_row(final, key) for key in final]
    for sparsity, names in targets:
        yield MagnitudePruning(**values, final_sparsity=sparsity, params=_prunable(names, side))


def _table_row(table: Entry, key: Any) -> tuple[float, tuple[Pattern, ...]]:
    try:
        return fields.fraction(key), fields.read_field(table, key, fields.patterns)
    except fields.ExpectedError as expected:
        raise ConfigError(
            f"{table.places[key]}: a sparsity must be {expected}, not {key!r}."
        ) from None


def _never_phased(value: Any) -> None:
    if fields.flag(value):
        raise fields.ExpectedError("false")


def _prunable(params: tuple[Pattern, ...], side: Side) -> tuple[Pattern, ...]:
    """To a pruner, "everything" means the weights of dense and convolution layers."""
    everything = (ALL, "re:.*", "re:.") if side == "tensorflow" else (ALL,)
    return tuple(Pattern(ALL_PRUNABLE, p.where) if p.text in everything else p for p in params)


TRANSLATORS: dict[str, Callable[[Entry, Dialect], Iterator[Modifier]]] = {
    "EpochRangeModifier": _epoch_range,
    "SetLearningRateModifier": _set_learning_rate,
    "LearningRateModifier": _learning_rate,
    "LearningRateFunctionModifier": _learning_rate_function,
    "SetWeightDecayModifier": _set_weight_decay,
    "TrainableParamsModifier": _trainable_params,
    "ConstantPruningModifier": _constant_pruning,
    "GMPruningModifier": _magnitude_pruning,
    "MagnitudePruningModifier": _magnitude_pruning,
    "GlobalMagnitudePruningModifier": partial(_magnitude_pruning, global_sparsity=True),
    "DistillationModifier": _distillation,
    "QuantizationModifier": translate_quantization,
}
