"""Several tasks that one model solves together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchport.heads.base import Head, Logits, MetricInputs
from torchport.heads.single import SingleHead
from torchport.metrics import Mean
from torchport_compat.checks import check_instance, check_unique, number
from torchport_compat.errors import ConfigError


class MultiHead(Head):
    """The weighted sum of several heads' losses.

    Labels are a dictionary by head name. Logits are too, or one tensor that holds each head's
    logits in turn. Predictions are called `<head>/<prediction>`, and metrics `<metric>/<head>`.

    Args:
        heads: Heads that each have a `name`.
        head_weights: A factor for each head's loss. By default, 1.

    Example:
        >>> from torchport.adanet import BinaryClassHead, RegressionHead
        >>> heads = [BinaryClassHead(name="click"), RegressionHead(name="price")]
        >>> MultiHead(heads).logits_dimension
        2
    """

    def __init__(
        self, heads: Sequence[SingleHead], head_weights: Sequence[float] | None = None
    ) -> None:
        for head in heads:
            check_instance("Each of heads", head, SingleHead)
        if not heads or not all(head.name for head in heads):
            raise ConfigError("MultiHead needs at least one head, and a name= on each.")
        check_unique("heads", [str(head.name) for head in heads])
        self.heads = {str(head.name): head for head in heads}
        self.head_weights = [1.0] * len(heads) if head_weights is None else list(head_weights)
        if len(self.head_weights) != len(heads):
            raise ConfigError(f"head_weights needs {len(heads)} numbers, one for each head.")
        for weight in self.head_weights:
            number("Each of head_weights", weight, least=0)
        self.logits_dimension = sum(head.logits_dimension for head in heads)
        self.weight_columns = frozenset().union(*(head.weight_columns for head in heads))

    def loss(self, logits: Logits, labels: Any, features: Any = None) -> Tensor:
        parts, labels = self._split(logits), self._by_name("labels", labels)
        losses = [
            weight * head.loss(parts[name], labels[name], features)
            for (name, head), weight in zip(self.heads.items(), self.head_weights, strict=True)
        ]
        return torch.stack(losses).sum()

    def predictions(self, logits: Logits) -> dict[str, Tensor]:
        parts = self._split(logits)
        return {
            f"{name}/{key}": value
            for name, head in self.heads.items()
            for key, value in head.predictions(parts[name]).items()
        }

    def create_metrics(self) -> dict[str, Metric]:
        return {
            f"{key}/{name}": metric
            for name, head in self.heads.items()
            for key, metric in {"loss": Mean(), **head.create_metrics()}.items()
        }

    def metric_inputs(self, logits: Logits, labels: Any, features: Any = None) -> MetricInputs:
        parts, labels = self._split(logits), self._by_name("labels", labels)
        inputs: MetricInputs = {}
        for name, head in self.heads.items():
            batch = parts[name], labels[name], features
            loss = head.loss(*batch)
            inputs[f"loss/{name}"] = loss, loss.new_full((), len(parts[name]))
            inputs |= {f"{key}/{name}": each for key, each in head.metric_inputs(*batch).items()}
        return inputs

    def check_labels(self, labels: Any) -> None:
        labels = self._by_name("labels", labels)
        for name, head in self.heads.items():
            head.check_labels(labels[name])

    def _split(self, logits: Logits) -> Mapping[str, Tensor]:
        if not isinstance(logits, Tensor):
            return self._by_name("logits", logits)
        if logits.ndim < 2 or logits.shape[-1] != self.logits_dimension:
            raise ConfigError(
                f"MultiHead needs logits of shape [batch, {self.logits_dimension}], or a "
                f"dictionary by head name, but got the shape {list(logits.shape)}."
            )
        widths = [head.logits_dimension for head in self.heads.values()]
        return dict(zip(self.heads, torch.split(logits, widths, dim=-1), strict=True))

    def _by_name(self, what: str, values: Any) -> Mapping[str, Tensor]:
        if not isinstance(values, Mapping) or not self.heads.keys() <= values.keys():
            got = sorted(values) if isinstance(values, Mapping) else type(values).__name__
            raise ConfigError(
                f"MultiHead needs {what} as a dictionary with the keys {list(self.heads)}, "
                f"but got {got}."
            )
        return values
