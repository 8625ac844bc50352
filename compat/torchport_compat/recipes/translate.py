"""Each supported SparseML modifier, as native ones."""

from collections.abc import Callable, Iterator
from functools import partial

from torchport_compat.recipes import fields
from torchport_compat.recipes import translate_pruners as pruners
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.modifiers import (
    ConstantRate,
    CosineRestartsRate,
    CurveRate,
    Distillation,
    EpochRange,
    MilestoneRate,
    Modifier,
    Rate,
    StepRate,
    Trainable,
    WeightDecay,
)
from torchport_compat.recipes.reading import Dialect, read_modifier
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


TRANSLATORS: dict[str, Callable[[Entry, Dialect], Iterator[Modifier]]] = {
    "EpochRangeModifier": _epoch_range,
    "SetLearningRateModifier": _set_learning_rate,
    "LearningRateModifier": _learning_rate,
    "LearningRateFunctionModifier": _learning_rate_function,
    "SetWeightDecayModifier": _set_weight_decay,
    "TrainableParamsModifier": _trainable_params,
    "ConstantPruningModifier": pruners.constant_pruning,
    "GMPruningModifier": pruners.magnitude_pruning,
    "MagnitudePruningModifier": pruners.magnitude_pruning,
    "GlobalMagnitudePruningModifier": partial(pruners.magnitude_pruning, global_sparsity=True),
    "ACDCPruningModifier": pruners.acdc_pruning,
    "OBSPruningModifier": pruners.obs_pruning,
    "MFACPruningModifier": pruners.mfac_pruning,
    "DistillationModifier": _distillation,
    "QuantizationModifier": translate_quantization,
}
