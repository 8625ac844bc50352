"""Estimator style: a `model_fn` computes the outputs, the loss and the metrics itself."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from torchport.metrics import keep_logits
from torchport.metrics.names import metric_name
from torchport.metrics.torchmetrics_internals import count_update
from torchport.models.keras.objective import CompiledObjective, RunningMetrics, unique_name
from torchport.runtime import StepModule
from torchport.runtime.callbacks.defaults import as_callbacks
from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.torch_utils.trees import leaves


class EstimatorSpec(NamedTuple):
    """What a `model_fn(model, inputs, labels)` returns for one batch.

    Attributes:
        outputs: What `predict` returns.
        loss: The batch's loss. The layers' regularizers are added to it.
        metrics: A dictionary or a list. A tensor is averaged over the examples. A torchmetrics
            `Metric` that has been updated with this batch is added up over the batches, and reset.
        train_hooks: Lightning callbacks for training. Those of the first call are used.
        val_hooks: The same for validation and evaluation.

    Example:
        >>> def model_fn(model, inputs, labels):
        ...     outputs = model(inputs)
        ...     return EstimatorSpec(outputs, loss=(outputs - labels).square().mean())
        >>> model_fn(nn.Identity(), torch.ones(2), torch.zeros(2)).loss
        tensor(1.)
    """

    outputs: Any = None
    loss: Tensor | None = None
    metrics: Mapping[str, Any] | Sequence[Any] | None = None
    train_hooks: Iterable[Callback] | None = None
    val_hooks: Iterable[Callback] | None = None


ModelFn = Callable[[Any, Any, Any], EstimatorSpec]


class ModelFnObjective(CompiledObjective):
    def __init__(self, model_fn: ModelFn) -> None:
        super().__init__(has_loss=True)
        if not callable(model_fn):
            raise ConfigError(
                f"model_fn must be a function (model, inputs, labels), not {model_fn!r}."
            )
        self._model_fn = model_fn
        self._keeps_logits = {True: True, False: True}  # by mode; dropped once it finds none
        self._passes_outputs_on = False  # a spec's outputs are those of one call of the model

    def predict(self, model: StepModule, x: Any) -> Any:
        try:
            with _results_of(model) as results:
                outputs = self._call(model, x, None).outputs
        except (TypeError, AttributeError) as error:
            # The original called a model_fn once, with labels, and predicted from that graph.
            if self._passes_outputs_on and len(results) == 1:
                return results[0]
            raise TorchportError(
                f"model_fn failed in prediction, where labels is None ({error}). Have it return "
                "EstimatorSpec(outputs) before it uses them."
            ) from error
        if outputs is None:
            raise ConfigError("model_fn gave no outputs to predict. Return EstimatorSpec(outputs).")
        return outputs

    def score(
        self, model: StepModule, x: Any, y: Any, running: RunningMetrics, examples: int
    ) -> Tensor:
        watch: AbstractContextManager[list[Any]]
        watch = nullcontext([]) if self.is_ready else _results_of(model)
        with (
            keep_logits() if self._keeps_logits[model.training] else nullcontext() as logits,
            watch as results,
        ):
            spec = self._call(model, x, y)
        self._keeps_logits[model.training] = logits is not None and logits.noted_any
        if not isinstance(spec.loss, Tensor) or spec.loss.numel() != 1:
            raise ConfigError(f"model_fn must give a loss of one number, not {spec.loss!r}.")
        total = model.regularized(spec.loss.reshape(()))
        running.add_mean("loss", total, examples)
        for name, metric in _named(spec.metrics).items():
            if isinstance(metric, Metric):
                _take_over(metric, name, running, counts=examples > 0)
            else:
                value = torch.as_tensor(metric, device=total.device)
                running.add_mean(name, value.float().mean(), examples)
        if not self.is_ready:
            self.train_hooks, self.val_hooks = map(as_callbacks, (spec.train_hooks, spec.val_hooks))
            given, made = ([id(leaf) for leaf in leaves(each)] for each in (spec.outputs, results))
            self._passes_outputs_on = len(results) == 1 and given == made
            self.is_ready = True
        return total

    def _call(self, model: StepModule, x: Any, y: Any) -> EstimatorSpec:
        spec = self._model_fn(model, x, y)
        if not isinstance(spec, EstimatorSpec):
            raise ConfigError(
                f"model_fn must return an EstimatorSpec, not a {type(spec).__name__}."
            )
        return spec


@contextmanager
def _results_of(model: nn.Module) -> Iterator[list[Any]]:
    results: list[Any] = []
    with model.register_forward_hook(lambda _, __, result: results.append(result)):
        yield results


def _named(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        listed = (
            [] if metrics is None else metrics if isinstance(metrics, tuple | list) else [metrics]
        )
        pairs = [
            (metric_name(each) if isinstance(each, Metric) else f"metric_{number}", each)
            for number, each in enumerate(listed, 1)
        ]
    else:
        pairs = list(metrics.items())
    named: dict[str, Any] = {}
    for name, metric in pairs:
        named[unique_name(name, {"loss", *named})] = metric
    return named


def _take_over(metric: Metric, name: str, running: RunningMetrics, *, counts: bool) -> None:
    """Move one batch's state into `running`, whether or not `model_fn` reuses the metric."""
    if metric.full_state_update is not False:
        raise ConfigError(
            f"The states of the metric {name!r} cannot be added up. Set full_state_update = False "
            "on its class if they can, or return its value for the batch."
        )
    total = running.copy_of(metric, name, metric.device)
    if counts:
        count_update(total)
        total.merge_state(move_data_to_device(metric.metric_state, total.device))
    metric.reset()
