"""Metrics of training batches, kept in checkpoints so that a resumed run reports the same."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from torchport.data.batches import copy_arrays
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.distributed.collectives import gather_objects

MetricState = dict[str, dict[str, Any]]  # the states of a metric and of those inside it, by path


class TrainingMetricsCallback(StepCallback):
    """Saves each rank's running metrics. They are offered back at the same step and rank count."""

    def __init__(self) -> None:
        self._trainer: Trainer | None = None
        self._saved: dict[str, Any] = {}

    def metrics(self) -> Mapping[str, Metric]:
        """The metrics to save."""
        raise NotImplementedError

    def resume(self, module: LightningModule, states: Mapping[str, MetricState]) -> None:
        """Called as training starts, with this rank's saved states by name, if there are any."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._trainer, ranks = trainer, self._saved.get("ranks", ())
        fits = self._saved.get("step") == pl_module.global_step and len(ranks) == trainer.world_size
        self.resume(pl_module, ranks[trainer.global_rank] if fits else {})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved, self._trainer = self.state_dict(), None

    def on_exception(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._trainer = None

    def state_dict(self) -> dict[str, Any]:
        """While training runs, all ranks must call this."""
        if self._trainer is None:
            return self._saved
        if not (own := {name: metric_state(each) for name, each in self.metrics().items()}):
            return {}
        step = self._trainer.lightning_module.global_step
        return {"step": step, "ranks": gather_objects(self._trainer, own)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None}


def on_device(metrics: Mapping[str, Metric], device: torch.device) -> Mapping[str, Metric]:
    """The metrics, moved to `device`. They are not layers, so they do not follow the module."""
    for metric in metrics.values():
        if metric.device != device:
            metric.to(device)
    return metrics


def metric_state(metric: Metric) -> MetricState:
    """A copy of what `metric` has added up, on the host."""
    states = {path: part.metric_state for path, part in _parts(metric).items()}
    on_host: MetricState = copy_arrays(move_data_to_device(states, torch.device("cpu")))
    return on_host


def restart_metric(metric: Metric, state: MetricState | None) -> None:
    """Reset `metric`, and give it `state` if that is from a metric of its kind."""
    metric.reset()
    parts = _parts(metric)
    if state and _layout(state) == _layout({p: part.metric_state for p, part in parts.items()}):
        for path, part in parts.items():
            for name, value in move_data_to_device(copy_arrays(state[path]), part.device).items():
                setattr(part, name, value)


def _parts(metric: Metric) -> dict[str, Metric]:
    return {path: part for path, part in metric.named_modules() if isinstance(part, Metric)}


def _layout(state: MetricState) -> set[tuple[str, str]]:
    return {(path, name) for path, values in state.items() for name in values}
