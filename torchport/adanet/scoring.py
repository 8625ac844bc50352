"""Evaluating every candidate of an iteration in one pass over the data."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from torchport.adanet.building import NewSubnetwork
from torchport.adanet.ensemble import Ensemble, Member
from torchport.adanet.search import Search
from torchport.adanet.subnetwork import Subnetwork
from torchport.heads import Logits
from torchport_compat.errors import ConfigError

_KINDS = ("ensemble/", "subnetwork/")


def scope_of(part: Ensemble | Member) -> str:
    """The prefix of a candidate's metrics, and the folder of its summaries."""
    return f"ensemble/{part.name}" if isinstance(part, Ensemble) else f"subnetwork/{part.key}"


def within(part: Ensemble | Member, results: Mapping[str, Any]) -> dict[str, Any]:
    """One candidate's share of an evaluation's results, under their plain names."""
    prefix = scope_of(part) + "/"
    return {key.removeprefix(prefix): v for key, v in results.items() if key.startswith(prefix)}


def unscoped(results: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in results.items() if not key.startswith(_KINDS)}


class Scorer(nn.Module):
    """Holds a set of the head's metrics for each candidate and each new subnetwork."""

    def __init__(
        self, search: Search, candidates: Sequence[Ensemble], learners: Sequence[NewSubnetwork]
    ) -> None:
        super().__init__()
        self._search, self._candidates, self._learners = search, candidates, learners
        parts: list[Ensemble | Member] = [*candidates, *(each.member for each in learners)]
        self.metrics = {scope_of(part): search.head.create_metrics() for part in parts}
        self._follows_device = nn.ModuleList(self.scoped_metrics().values())

    def scoped_metrics(self) -> dict[str, Metric]:
        return {
            f"{scope}/{name}": metric
            for scope, metrics in self.metrics.items()
            for name, metric in metrics.items()
        }

    def score_batch(
        self, outputs: Mapping[str, Subnetwork], features: Any, labels: Any, best: Ensemble
    ) -> dict[str, Tensor]:
        """Return the batch's means: those of `best` by name, and everyone's under their scope."""
        means: dict[Ensemble | Member, dict[str, Tensor]] = {}
        for ensemble in self._candidates:
            mixture, parts = ensemble.mixture, ensemble.pick(outputs)
            own = self._score(
                ensemble, mixture(parts), features, labels, mixture.predictions(parts)
            )
            means[ensemble] = own | {"adanet_loss": mixture.penalized(own["loss"], parts)}
        for member, builder in self._learners:
            output = outputs[member.key]
            means[member] = self._score(member, output.logits, features, labels, {})
            if self._search.report_materializer and (report := builder.build_subnetwork_report()):
                values = {name: metric(output, labels) for name, metric in report.metrics.items()}
                means[member] |= _batch_means("A report's metrics", values)
        scoped = {f"{scope_of(p)}/{k}": v for p, own in means.items() for k, v in own.items()}
        return scoped | means[best]

    def _score(
        self,
        part: Ensemble | Member,
        logits: Logits,
        features: Any,
        labels: Any,
        extra_predictions: Mapping[str, Tensor],
    ) -> dict[str, Tensor]:
        """Update the head's metrics, and return the batch's loss and what `metric_fn` gives."""
        head, metric_fn = self._search.head, self._search.metric_fn
        for name, arguments in head.metric_inputs(logits, labels, features).items():
            self.metrics[scope_of(part)][name].update(*arguments)
        means = {"loss": head.loss(logits, labels, features)}
        if metric_fn is not None:
            predictions = {**head.predictions(logits), **extra_predictions}
            offered = {"features": features, "labels": labels, "predictions": predictions}
            wanted = inspect.signature(metric_fn).parameters
            own = _batch_means("metric_fn", metric_fn(**{name: offered[name] for name in wanted}))
            if taken := own.keys() & {"loss", "adanet_loss", *self.metrics[scope_of(part)]}:
                raise ConfigError(f"metric_fn gives {sorted(taken)}, which exist. Rename them.")
            means |= own
        return means


def _batch_means(source: str, values: object) -> dict[str, Tensor]:
    if not isinstance(values, Mapping) or not all(
        isinstance(value, Tensor | float | int) for value in values.values()
    ):
        raise ConfigError(
            f"{source} must give tensors by name: each the batch's mean, or a value for each "
            f"example. It gave {values!r}. For a metric with a state, subclass the head."
        )
    return {name: torch.as_tensor(value).float().mean() for name, value in values.items()}
