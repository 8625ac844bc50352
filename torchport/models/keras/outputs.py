"""Keras style: a loss, a weight and metrics for each of a model's outputs."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from torchport.metrics import Loss, get_loss, get_metric, keep_logits
from torchport.metrics.logits import detached, has_logits
from torchport.metrics.names import class_axis, feed_metric, metric_name, takes_probabilities
from torchport.models.keras.forward_call import ForwardCall
from torchport.models.keras.objective import CompiledObjective, RunningMetrics, unique_name
from torchport.runtime import StepModule
from torchport_compat.errors import ConfigError, TorchportWarning, suggest
from torchport_compat.torch_utils.trees import leaves


@dataclass(frozen=True)
class _ScoredOutput:
    """An output that has a loss."""

    name: str
    loss: Loss
    weight: float
    metrics: dict[str, Metric]

    def output(self, outputs: Mapping[str, Tensor]) -> Tensor:
        if self.name not in outputs:
            raise ConfigError(f"forward no longer returns {self.name!r}, only {list(outputs)}.")
        return outputs[self.name]

    def score(self, targets: Mapping[str, Any], outputs: Mapping[str, Tensor]) -> Tensor:
        y_pred = self.output(outputs)
        if (y_true := targets.get(self.name)) is None:
            raise ConfigError(
                f"{self.name} has a loss but no targets. Give y, or a loader of (x, y) batches."
            )
        try:
            return self.loss(y_true, y_pred)
        except ConfigError as error:
            raise ConfigError(f"The loss of {self.name}: {error}") from None

    def weigh(self, loss: Tensor) -> Tensor:
        return loss if self.weight == 1 else self.weight * loss


class PerOutputObjective(CompiledObjective):
    """The arguments of `compile`, matched to the outputs once the model has given some."""

    def __init__(self, call: ForwardCall, loss: Any, loss_weights: Any, metrics: Any) -> None:
        super().__init__(has_loss=loss is not None)
        for each in _entries(loss):
            get_loss(each)
        for each in _entries(metrics):
            get_metric(each)
        for each in _entries(loss_weights):
            if not isinstance(each, Real):
                raise ConfigError(f"loss_weights must be numbers, but one is {each!r}.")
        self._call, self._loss, self._weights, self._metrics = call, loss, loss_weights, metrics
        self._names: list[str] = []
        self._scored: list[_ScoredOutput] = []
        self._device = torch.device("cpu")
        self._keeps_logits = {True: True, False: True}  # by mode; dropped once it finds none

    def predict(self, model: StepModule, x: Any) -> Any:
        args, kwargs = self._call.arguments(x)
        try:
            return model(*args, **kwargs)
        except TypeError:
            self._call.positional(x)  # says so, if it is the inputs that do not fit
            raise

    def score(
        self, model: StepModule, x: Any, y: Any, running: RunningMetrics, examples: int
    ) -> Tensor:
        training = model.training
        with keep_logits() if self._keeps_logits[training] else nullcontext():
            outputs = self.predict(model, x)
        outputs = name_outputs(outputs)
        if not self.is_ready:
            self._bind(outputs)
        if self._keeps_logits[training]:
            self._keeps_logits[training] = any(map(has_logits, outputs.values()))
        if (device := self._scored[0].output(outputs).device) != self._device:
            self._move_losses(device)
        targets = self._targets(y)
        losses = [scored.score(targets, outputs) for scored in self._scored]
        total = model.regularized(
            reduce(operator.add, map(_ScoredOutput.weigh, self._scored, losses))
        )
        running.add_mean("loss", total, examples)
        if len(self._names) > 1:
            for scored, loss in zip(self._scored, losses, strict=True):
                running.add_mean(f"{scored.name}_loss", loss, examples)
        for scored in self._scored:
            for key, prototype in scored.metrics.items():
                metric = running.copy_of(prototype, key, self._device)
                if examples:
                    y_true, y_pred = targets[scored.name], detached(outputs[scored.name])
                    feed_metric(metric, y_true, y_pred, class_axis(scored.loss))
        self.is_ready = True
        return total

    def _move_losses(self, device: torch.device) -> None:
        """A loss module may hold class weights, which are no part of the model's state."""
        self._device = device
        for scored in self._scored:
            if isinstance(function := getattr(scored.loss, "function", None), nn.Module):
                function.to(device)

    def _bind(self, outputs: Mapping[str, Tensor]) -> None:
        names = self._names = list(outputs)
        losses = _for_each(names, self._loss, "loss")
        weights = _for_each(names, self._weights, "loss_weights")
        given, is_shared = self._metrics, not _is_per_output(self._metrics, len(names))
        metrics = [given] * len(names) if is_shared else _for_each(names, given, "metrics")
        self._scored = []
        taken = {"loss", *(f"{name}_loss" for name in names)}
        for name, loss, weight, own in zip(names, losses, weights, metrics, strict=True):
            if loss is None:
                if own and not is_shared:
                    warnings.warn(
                        f"{name} has no loss, so its metrics are left out. To have them, give it a "
                        "loss with a weight of 0.",
                        TorchportWarning,
                        stacklevel=2,
                    )
                continue
            loss, prefix = get_loss(loss), f"{name}_" if len(names) > 1 else ""
            _warn_of_logits(name, loss, outputs[name])
            shape = outputs[name].shape
            classes = max(shape[class_axis(loss)], 2) if len(shape) > 1 else 2
            made = {}
            for each in _entries(own):
                taken.add(key := unique_name(prefix + metric_name(each), taken))
                made[key] = get_metric(each, loss=loss, num_classes=classes)
            weight = 1.0 if weight is None else float(weight)
            self._scored.append(_ScoredOutput(name, loss, weight, made))
        if not self._scored:
            raise ConfigError(
                "No output has a loss. Call compile(loss=...) or compile(model_fn=...)."
            )

    def _targets(self, y: Any) -> Mapping[str, Any]:
        """By output. A list has an entry for each output, or for each that has a loss."""
        if isinstance(y, Mapping):
            _check_names(y, self._names, "y")
            return y
        listed = y if isinstance(y, tuple | list) else [] if y is None else [y]
        scored = [each.name for each in self._scored]
        if listed and len(listed) not in (len(self._names), len(scored)):
            raise ConfigError(
                f"There are {len(listed)} target arrays, but the outputs with a loss are {scored}. "
                "Give one for each, as a list or a dictionary."
            )
        return dict(
            zip(scored if len(listed) == len(scored) else self._names, listed, strict=False)
        )


def name_outputs(outputs: Any) -> dict[str, Any]:
    """A dictionary's keys or a named tuple's fields, or else `output_1`, `output_2`..."""
    if isinstance(outputs, Tensor):
        return {"output_1": outputs}
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if hasattr(outputs, "_asdict"):
        return dict(outputs._asdict())
    if not isinstance(outputs, tuple | list):
        raise ConfigError(
            f"forward must return a tensor, or a list or dictionary of them, not {outputs!r}."
        )
    return {f"output_{number}": output for number, output in enumerate(leaves(outputs), 1)}


def _warn_of_logits(name: str, loss: Loss, output: Tensor) -> None:
    if takes_probabilities(loss) and ((output < 0) | (output > 1)).any():
        warnings.warn(
            f"{name} has values outside 0 to 1, but its loss takes probabilities and clips them. "
            f"For logits, use torchport.metrics.losses.{type(loss).__name__}(from_logits=True).",
            TorchportWarning,
            stacklevel=2,
        )


def _is_by_name(argument: object) -> bool:
    return isinstance(argument, Mapping) and "class_name" not in argument


def _entries(argument: Any) -> list[Any]:
    """The losses or metrics in any nesting of lists and dictionaries."""
    if _is_by_name(argument) or isinstance(argument, tuple | list):
        parts = argument.values() if isinstance(argument, Mapping) else argument
        return [entry for part in parts for entry in _entries(part)]
    return [] if argument is None else [argument]


def _is_per_output(metrics: Any, outputs: int) -> bool:
    if not isinstance(metrics, tuple | list):
        return _is_by_name(metrics)
    return len(metrics) == outputs or any(isinstance(each, tuple | list) for each in metrics)


def _for_each(names: Sequence[str], argument: Any, title: str) -> list[Any]:
    if _is_by_name(argument):
        _check_names(argument, names, title)
        return [argument.get(name) for name in names]
    if not isinstance(argument, tuple | list):
        return [argument] * len(names)
    if len(argument) != len(names):
        raise ConfigError(
            f"{title} has length {len(argument)}, but the model's outputs are {list(names)}. Give "
            "an entry for each; it may be None."
        )
    return list(argument)


def _check_names(given: Mapping[str, Any], names: Sequence[str], title: str) -> None:
    for name in given:
        if name not in names:
            raise ConfigError(
                f"{title} names {name!r}, but the model's outputs are {list(names)}."
                f"{suggest(name, names)}"
            )
