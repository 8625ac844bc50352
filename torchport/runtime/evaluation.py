"""Adding up an evaluation, so that every example counts once whatever the batches and ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from torchport.data.batches import count_examples, take_examples, to_numpy
from torchport.data.sharding import InputFn
from torchport.runtime.callbacks.base import notify
from torchport.runtime.distributed.collectives import connect_metrics, gather_objects, share_buffers
from torchport.runtime.logic import StepLogic
from torchport.runtime.xla.devices import run_pending
from torchport.runtime.xla.joining import evaluation_batches
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import preserve_rng
from torchport_compat.torch_utils.state import evaluation_mode, preserve_state


class Evaluation:
    """One pass of `evaluate_batch` over a rank's batches."""

    def __init__(self, module: StepLogic, trainer: Trainer, loader: Any = None) -> None:
        self._module, self._trainer = module, trainer
        self._sums: dict[str, tuple[Tensor, Tensor]] = {}
        self._examples = 0
        self._limit = _examples_before_padding(loader)
        share_buffers(trainer, module)
        for metric in module.evaluation_metrics().values():
            metric.reset()

    def add(self, batch: Any) -> None:
        examples = count_examples(batch)
        if self._limit is not None and self._examples + examples > self._limit:
            examples = self._limit - self._examples
            if not examples and isinstance(self._trainer.strategy, ModelParallelStrategy):
                # The other ranks wait for this one's shards of the weights.
                with preserve_state(nn.ModuleList(self._module.evaluation_metrics().values())):
                    self._module.evaluate_batch(batch)
            batch = take_examples(batch, slice(examples))
        if not examples:
            return
        self._examples += examples
        means = self._module.evaluate_batch(batch)
        run_pending(self._module.device)
        for name, mean in means.items():
            value = torch.as_tensor(mean).detach().cpu().double()
            weight = torch.full_like(value, examples)
            if self._module.skips_nan:
                weight = weight.masked_fill(value.isnan(), 0)
                value = value.masked_fill(value.isnan(), 0)
            _accumulate(self._sums, name, value * weight, weight)

    def finish(self) -> dict[str, Any]:
        """The results for all ranks together: floats, or arrays where a metric has several."""
        totals: dict[str, tuple[Tensor, Tensor]] = {}
        parts = gather_objects(self._trainer, (self._examples, self._sums))
        if not any(examples for examples, _ in parts):
            raise ConfigError(
                "The input gave no examples to evaluate. Check what input_fn returns."
            )
        for _, sums in parts:
            for name, (total, weight) in sums.items():
                _accumulate(totals, name, total, weight)
        results = {name: total / weight for name, (total, weight) in totals.items()}
        means = {name: _plain(value) for name, value in results.items()}
        metrics = self._module.evaluation_metrics()
        connect_metrics(self._trainer, metrics.values())
        return means | plain_results(metrics)


class LoaderEvaluations:
    """A Trainer's validation or test: an `Evaluation` of each of its loaders in turn."""

    def __init__(self, module: StepLogic, trainer: Trainer, loaders: Any) -> None:
        self._module, self._trainer = module, trainer
        self._loaders = CombinedLoader(loaders).flattened
        self._results: list[dict[str, Any]] = []
        self._present = Evaluation(module, trainer, self._loaders[0])

    def add(self, batch: Any, loader: int) -> None:
        self._advance_to(loader)
        self._present.add(batch)

    def finish(self) -> dict[str, Any]:
        """The results. With several loaders, names end in Lightning's `/dataloader_idx_<n>`."""
        if self._results:  # else there is one loader, or a CombinedLoader has joined the batches
            self._advance_to(len(self._loaders) - 1)
        results = [*self._results, self._present.finish()]
        if len(results) == 1:
            return results[0]
        return {
            f"{name}/dataloader_idx_{index}": value
            for index, own in enumerate(results)
            for name, value in own.items()
        }

    def _advance_to(self, loader: int) -> None:
        while len(self._results) < loader:  # the loaders share the module's metrics
            self._results.append(self._present.finish())
            following = self._loaders[len(self._results)]
            self._present = Evaluation(self._module, self._trainer, following)


def plain_results(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    """Compute the metrics as floats or arrays. One that gives a dictionary brings its own names."""
    results: dict[str, Any] = {}
    for name, metric in metrics.items():
        value = metric.compute()
        results |= value if isinstance(value, Mapping) else {name: value}
    return {name: _plain(value) for name, value in results.items()}


def numbers_in(results: Mapping[str, Any]) -> dict[str, float]:
    """The results that are one number each, which is all that Lightning's loggers take."""
    return {name: value for name, value in results.items() if isinstance(value, float | int)}


def evaluate_in_place(
    module: StepLogic,
    input_fn: InputFn,
    steps: int | None = None,
    hooks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Evaluate from a callback of a running `fit`, on all ranks, without disturbing training.

    Args:
        module: The module that is being trained.
        input_fn: The batches to evaluate on, or a function that returns them.
        steps: How many batches to use. By default, all.
        hooks: Callbacks that get Lightning's validation events. By the last two events, the results
            are in `module.last_evaluation`, and in `trainer.callback_metrics` as `val_<name>`.

    Returns:
        The loss and the metrics, by name.

    Example:
        >>> data = [(torch.eye(2), torch.eye(2))]
        >>> class Validate(Callback):
        ...     def on_train_end(self, trainer, module):
        ...         print("loss" in evaluate_in_place(module, data))
        >>> module = torchport.ClassificationEstimatorModule(nn.Linear(2, 2))
        >>> _ = torchport.Estimator(module).train(data, steps=1, hooks=[Validate()])
        True
    """
    trainer, device = module.trainer, module.device
    with preserve_rng(device), evaluation_mode(module):
        notify(hooks, "on_validation_start", trainer, module)
        notify(hooks, "on_validation_epoch_start", trainer, module)
        evaluation = Evaluation(module, trainer)
        for index, batch in enumerate(evaluation_batches(trainer, input_fn, steps)):
            batch = trainer.strategy.batch_to_device(trainer.precision_plugin.convert_input(batch))
            notify(hooks, "on_validation_batch_start", trainer, module, batch, index)
            with trainer.precision_plugin.forward_context():
                evaluation.add(batch)
            notify(hooks, "on_validation_batch_end", trainer, module, None, batch, index)
        results = module.last_evaluation = evaluation.finish()
        for name, value in numbers_in(results).items():
            trainer.callback_metrics[f"val_{name}"] = torch.tensor(value)
        notify(hooks, "on_validation_epoch_end", trainer, module)
        notify(hooks, "on_validation_end", trainer, module)
    return results


def _accumulate(
    sums: dict[str, tuple[Tensor, Tensor]], name: str, total: Tensor, weight: Tensor
) -> None:
    before = sums.get(name, (0.0, 0.0))
    sums[name] = (total + before[0], weight + before[1])


def _examples_before_padding(loader: Any) -> int | None:
    """A DistributedSampler evens out its shards by repeating examples at their ends."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or sampler.drop_last:
        return None
    return len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def _plain(value: Any) -> Any:
    value = to_numpy(value)
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value
