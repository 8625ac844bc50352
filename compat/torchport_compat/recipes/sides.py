"""Which side of SparseML a recipe was written for, and what its mask types mean there."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.fields import ExpectedError, extent, patterns, read_field
from torchport_compat.recipes.modifiers import ALL_PRUNABLE, ONE_EXTRA_ZERO, Group, Side

PRUNING_RULES: dict[Side, dict[str, Any]] = {
    "tensorflow": {
        "zeros": ONE_EXTRA_ZERO,
        "first_update": "after_one_step",
        "layout": "tensorflow",
        "regrow": True,
    },
    "pytorch": {},  # the native defaults
}

_NAMED_GROUPS: dict[Side, dict[str, Group]] = {
    "tensorflow": {
        "unstructured": Group(),
        "channel": Group(outputs="all", kernel="all"),
        "filter": Group(kernel="all"),
    },
    "pytorch": {
        "unstructured": Group(),
        "channel": Group(outputs="all", kernel="all"),
        "filter": Group(inputs="all", kernel="all"),
        "block4": Group(inputs=4, partial=True),
    },
}
_TAG_PREFIXES: dict[str, Side] = {"tensorflow_v1": "tensorflow", "pytorch": "pytorch"}
_NAME_SIGNS: dict[Side, re.Pattern[str]] = {
    "tensorflow": re.compile(r"/|:0\$?$|(?<!\w\.)\b(kernel|weights|biases)\b"),
    "pytorch": re.compile(r"\bweight\b|weight_[ih]h|^(?!re:)\w+\.\w|\\\."),
}
_TENSORFLOW_MODIFIERS = {
    "ConstantPruningModifier",
    "EpochRangeModifier",
    "GMPruningModifier",
    "LearningRateModifier",
    "SetLearningRateModifier",
    "TrainableParamsModifier",
}
_PYTORCH_KEYS = ("constant_logging", "global_sparsity", "param_groups", "phased", "score_type")


def modifier_name(entry: Entry) -> str:
    """The class that a tag such as `!pytorch.GMPruningModifier` names."""
    return (entry.tag or "").rpartition(".")[2]


def infer_side(entries: Sequence[Entry], others: Iterable[Entry] = ()) -> tuple[Side, str]:
    """The side that wrote these modifiers, and the evidence. `others` are those left out.

    Tags count first, then names, then whatever only PyTorch's side has.
    """
    for entry in entries:
        if side := _TAG_PREFIXES.get((entry.tag or "").partition(".")[0]):
            return side, f"it uses the tag !{entry.tag}"
    names = [name for entry in entries for name in _names(entry)]
    for side, sign in _NAME_SIGNS.items():
        for name in names:
            if sign.search(name):
                return side, f"it names {name!r}"
    for feature in _pytorch_features([*entries, *others], names):
        return "pytorch", f"only that side has {feature}"
    return "tensorflow", "the default, since nothing in it shows a side"


def read_mask_type(value: Any, side: Side) -> Group:
    """The group of weights that a `mask_type` stands for on `side`."""
    named = _NAMED_GROUPS[side]
    if isinstance(value, str) and value in named:
        return named[value]
    if ratio := _ratio(value):
        return Group(inputs=int(ratio[2]), keep=int(ratio[1]))
    if isinstance(value, str) and value.startswith(("[", "(")):
        value = [-1 if size.strip() == "-1" else size for size in value.strip("[]()").split(",")]
    if isinstance(value, list | tuple) and len(value) == 2:
        with suppress(ExpectedError):
            rows, columns = map(extent, value)
            # TensorFlow's kernels are [..., in, out]; PyTorch's weights are [out, in, ...].
            return Group(rows, columns) if side == "tensorflow" else Group(columns, rows)
    raise ExpectedError(f"{', '.join(named)}, 2:4 or a block such as [1, 4] (on the {side} side)")


def _ratio(mask_type: Any) -> re.Match[str] | None:
    """The N and the M of an N:M mask."""
    text = "2:4" if mask_type == "tensorrt" else mask_type
    return re.fullmatch(r"([1-9]\d{0,3}):([1-9]\d{0,3})", text) if isinstance(text, str) else None


def _names(entry: Entry) -> list[str]:
    if not entry.get("params"):
        return []
    return [pattern.text for pattern in read_field(entry, "params", patterns)]


def _pytorch_features(entries: Iterable[Entry], names: list[str]) -> Iterator[str]:
    if ALL_PRUNABLE in names:
        yield ALL_PRUNABLE
    for entry in entries:
        if modifier_name(entry) not in _TENSORFLOW_MODIFIERS:
            yield modifier_name(entry)
        yield from (key for key in _PYTORCH_KEYS if key in entry)
        if entry.get("mask_type") == "block4":
            yield "block4"
        if _ratio(entry.get("mask_type")):
            yield "N:M masks"
        if entry.get("lr_class") == "CosineAnnealingWarmRestarts":
            yield "cosine schedules"
        if isinstance(entry.get("final_sparsity"), dict):
            yield "a table of sparsities"
