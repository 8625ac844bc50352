"""Each output's loss, with its weight, and its metrics."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torchport.translation.code import Code, call, code
from torchport.translation.identifiers import identifier
from torchport.translation.keras_training import helpers
from torchport.translation.keras_training.conventions import Conventions
from torchport.translation.keras_training.entries import (
    ALLOW_MISSING,
    Entry,
    NotCarriedError,
    flattened,
    for_each_output,
    is_nested,
    plain,
    read_entry,
)
from torchport.translation.keras_training.formulas import (
    Formula,
    Prediction,
    find_formula,
    stock_name,
)
from torchport_compat import checks
from torchport_compat.graph import Graph
from torchport_compat.graph.keras_info import KerasOutput
from torchport_compat.mapping.checkpoint_metadata import layer_configs

_REDUCTIONS = {
    "auto": "mean",
    "sum_over_batch_size": "mean",
    "mean": "mean",
    "sum": "sum",
    "mean_with_sample_weight": "weighted mean",
}
# The classes of `torchport.metrics` by Keras's names in lower case, with their options' defaults.
_CLASSES: dict[str, tuple[str, dict[str, Any]]] = {
    "accuracy": ("Accuracy", {}),
    "binaryaccuracy": ("BinaryAccuracy", {"threshold": 0.5}),
    "categoricalaccuracy": ("CategoricalAccuracy", {}),
    "sparsecategoricalaccuracy": ("SparseCategoricalAccuracy", {}),
    "topkcategoricalaccuracy": ("TopKCategoricalAccuracy", {"k": 5}),
    "sparsetopkcategoricalaccuracy": ("TopKCategoricalAccuracy", {"k": 5}),
    "precision": ("Precision", dict.fromkeys(("thresholds", "top_k", "class_id"))),
    "recall": ("Recall", dict.fromkeys(("thresholds", "top_k", "class_id"))),
    "auc": ("AUC", {"num_thresholds": 200, "from_logits": False}),
}
_METRIC_KEYS = ("metrics", "weighted_metrics")
_ONLY_VALUES = {"curve": "ROC", "summation_method": "interpolation"}
_WITH_STATE = ("precision", "recall", "auc", "rootmeansquarederror")  # and no mean of a formula


class Metric(NamedTuple):
    """A metric of one output.

    Attributes:
        name: The key of its results.
        kind: Keras's name for it.
        formula: What it is given, and unless it has a `constructor`, what it is the mean of.
        constructor: The call that makes it.
        is_weighted: Whether it takes the sample weights.
        is_masked: Whether it leaves out masked steps.
    """

    name: str
    kind: str
    formula: Formula
    constructor: Code | None = None
    is_weighted: bool = False
    is_masked: bool = True

    @property
    def is_missing(self) -> bool:
        return self.constructor is None and self.formula.function is None


class ScoredOutput(NamedTuple):
    """An output that has a target in each batch.

    Attributes:
        kind: Keras's name for its loss.
        reduction: "mean", "sum" or "weighted mean".
    """

    prediction: Prediction
    kind: str
    formula: Formula
    reduction: str
    weight: float
    metrics: tuple[Metric, ...]


def scored_outputs(
    graph: Graph, version: Conventions, *, allow_missing: bool
) -> list[ScoredOutput]:
    """The outputs that have a loss.

    Raises:
        NotCarriedError: If a loss is not one of Keras's, unless that is allowed.
    """
    assert graph.keras is not None
    compiled = plain(dict(graph.keras.compiled or {}))
    names = [output.name for output in graph.keras.outputs]
    losses, weights = (for_each_output(compiled.get(k), names, k) for k in ("loss", "loss_weights"))
    metrics = {k: _metrics_for_each(compiled, k, names, version) for k in _METRIC_KEYS}
    scored, taken = [], {"loss", *(f"{name}_loss" for name in names)}
    for index, stored in enumerate(graph.keras.outputs):
        if losses[index] is None:
            if any(own[index] for own in metrics.values()):
                raise NotCarriedError(f"the output {stored.name!r} has metrics, but no loss")
            continue
        output = _prediction(graph, stored, version)
        entry = _resolved(read_entry(losses[index]), output, None)
        formula = find_formula(entry, output, version)
        if formula is None and not allow_missing:
            raise NotCarriedError(f"the loss {describe(entry)} has no translation", ALLOW_MISSING)
        reduction = str(entry.options.get("reduction", "auto"))
        if reduction not in _REDUCTIONS:
            raise NotCarriedError(f"the loss {entry.kind!r} has the reduction {reduction!r}")
        own = []
        for key, entries in metrics.items():
            for each in entries[index]:
                metric = _metric(read_entry(each), output, stock_name(entry, version), version)
                prefix = f"{output.name}_" * (len(names) > 1)
                name = _unique(prefix, metric.name.removeprefix(prefix), key, taken)
                is_weighted = key == "weighted_metrics"
                is_masked = metric.is_masked and (is_weighted or version.masks_metrics)
                own.append(metric._replace(name=name, is_weighted=is_weighted, is_masked=is_masked))
        weight = 1.0 if weights[index] is None else checks.number("A loss's weight", weights[index])
        formula = formula or Formula(None, output.tensor, entry.options)
        scored.append(
            ScoredOutput(output, entry.kind, formula, _REDUCTIONS[reduction], weight, tuple(own))
        )
    return scored


def describe(entry: Entry) -> str:
    """A loss or a metric, for a message."""
    options = [f"{k}={v!r}" for k, v in entry.options.items() if v and k != "reduction"]
    return f"{entry.kind[:80]!r}" + (f" with {', '.join(options)[:200]}" if options else "")


def _prediction(graph: Graph, output: KerasOutput, version: Conventions) -> Prediction:
    shapes = (
        s.shape
        for own in graph.signatures.values()
        for s in own.outputs.values()
        if s.ref == output.tensor
    )
    shape = next(shapes, None) or graph.spec(output.tensor).shape or ()
    config = graph.checkpoint.keras_config() if graph.checkpoint is not None else None
    is_layer = dict(layer_configs(config)).get(output.name, {}).get("class_name") == "Softmax"
    # Until the logits were kept, Keras looked for the op, and spelled a softmax of rank 3 out.
    is_spelled_out = output.activation == "softmax" and len(shape) > 2 and not is_layer
    is_hidden = version.has_plain_losses or (is_spelled_out and not version.keeps_logits)
    activation, logits = (None, None) if is_hidden else (output.activation, output.logits)
    is_kept = version.keeps_logits and not (is_layer and version.number < (3, 0))
    return Prediction(output.name, output.tensor, shape, output.mask, activation, logits, is_kept)


def _metrics_for_each(
    compiled: Mapping[str, Any], key: str, names: list[str], version: Conventions
) -> list[list[Any]]:
    stored = compiled.get(key)
    is_flat = isinstance(stored, list) and not any(map(is_nested, stored))
    if len(names) == 1 or not flattened(stored) or (is_flat and version.number < (3, 0)):
        return [flattened(stored)] * len(names)
    return [flattened(own) for own in for_each_output(stored, names, key)]


def _resolved(entry: Entry, output: Prediction, loss: str | None, is_binary: bool = False) -> Entry:
    """Keras chooses by the targets' shape too, but these classes take either form of them."""
    is_binary |= output.shape[-1:] == (1,)
    if entry.kind.lower() in ("ce", "crossentropy"):
        is_sparse = loss == "sparse_categorical_crossentropy"
        kind = "binary" if is_binary else "sparse_categorical" if is_sparse else "categorical"
        return entry._replace(kind=f"{kind}_crossentropy")
    # The class `Accuracy` tests for equality. Its label is the name, and the name's is itself.
    if entry.kind.lower() in ("acc", "accuracy") and entry.kind == entry.label:
        return entry._replace(kind="binary_accuracy" if is_binary else "categorical_accuracy")
    return entry


def _metric(entry: Entry, output: Prediction, loss: str | None, version: Conventions) -> Metric:
    is_binary = version.picks_accuracy_by_loss and loss == "binary_crossentropy"
    entry = _resolved(entry, output, loss, is_binary)
    if entry.kind == entry.label and entry.kind[:1].isupper() and version.number < (3, 0):
        entry = entry._replace(label=identifier(entry.label))  # "AUC" was reported as "auc"
    metric = Metric(entry.label, entry.kind, Formula(None, output.tensor, entry.options))
    key = "" if entry.is_custom else entry.kind.replace("_", "").lower()
    if key in _WITH_STATE:
        if entry.kind.islower() and version.number < (3, 0):
            return metric  # Keras 2 has these only as classes, so the function is the user's
        metric = metric._replace(is_masked=version.number < (3, 0))
    if key in _CLASSES:
        return metric._replace(constructor=_constructor(entry, *_CLASSES[key]))
    if key == "rootmeansquarederror":
        squares = code("functional.mean_squared_error")
        return metric._replace(constructor=call(helpers.RootOfMean, squares))
    is_loss = version.has_plain_losses or "reduction" in entry.options
    if key.startswith("cosine") and stock_name(entry, version) and not is_loss:
        options = entry.differing({"axis": -1})
        return metric._replace(
            formula=Formula("functional.cosine_similarity", output.tensor, options)
        )
    formula = find_formula(entry, output, version)
    return metric._replace(formula=formula) if formula and formula.ignored is None else metric


def _constructor(entry: Entry, kind: str, defaults: Mapping[str, Any]) -> Code | None:
    """The call that makes one of `torchport.metrics`, or None if that lacks an option."""
    for key in entry.unknown_options(defaults):
        value = entry.options[key]
        # An older AUC stored the thresholds that it had spaced evenly.
        is_usual = key == "thresholds" and isinstance(value, list) and _are_even(value)
        if not is_usual and value != _ONLY_VALUES.get(key):
            return None
    return call(f"metrics.{kind}", **entry.differing(defaults))


def _are_even(thresholds: list[Any]) -> bool:
    return all(
        isinstance(value, float)
        and math.isclose(value, number / (len(thresholds) + 1), abs_tol=1e-6)
        for number, value in enumerate(thresholds, 1)
    )


def _unique(prefix: str, label: str, key: str, taken: set[str]) -> str:
    def candidates() -> Iterator[str]:
        yield prefix + label
        if key == "weighted_metrics":
            yield f"{prefix}weighted_{label}"
        yield from (f"{prefix}{label}_{number + 1}" for number in range(len(taken) + 1))

    taken.add(name := next(each for each in candidates() if each not in taken))
    return name
