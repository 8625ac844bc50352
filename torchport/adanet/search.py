"""The settings of a search."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchport.adanet.ensemble import (
    ComplexityRegularizedEnsembler,
    Ensembler,
    GrowStrategy,
    Strategy,
)
from torchport.adanet.reports import ReportMaterializer
from torchport.adanet.selection import Evaluator
from torchport.adanet.subnetwork import Generator
from torchport.heads import Head
from torchport_compat.checks import check_instance, check_unique, choice, count, number
from torchport_compat.errors import ConfigError

MetricFn = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class Search:
    """The settings that all iterations of one search share.

    It takes those arguments of `Estimator` that are fields here.

    Example:
        >>> from torchport import adanet
        >>> generator = adanet.simple_dnn.Generator(optimizer=torch.optim.Adam)
        >>> search = Search(adanet.MultiClassHead(10), generator, max_iteration_steps=100)
    """

    head: Head
    subnetwork_generator: Generator
    max_iteration_steps: int
    # Their defaults are filled in below, since LightningCLI cannot save one that is an object.
    ensemblers: Sequence[Ensembler] = field(default_factory=list)
    ensemble_strategies: Sequence[Strategy] = field(default_factory=list)
    evaluator: Evaluator | None = None
    report_materializer: ReportMaterializer | None = None
    metric_fn: MetricFn | None = None
    force_grow: bool = False
    replicate_ensemble_in_training: bool = False
    adanet_loss_decay: float = 0.9
    debug: bool = False

    def __post_init__(self) -> None:
        check_instance("head", self.head, Head)
        check_instance("subnetwork_generator", self.subnetwork_generator, Generator)
        steps = count("max_iteration_steps", self.max_iteration_steps)
        vars(self).update(
            max_iteration_steps=steps,
            ensemblers=self.ensemblers or [ComplexityRegularizedEnsembler()],
            ensemble_strategies=self.ensemble_strategies or [GrowStrategy()],
        )
        number("adanet_loss_decay", self.adanet_loss_decay, least=0, below=1)
        _check_list("ensemblers", self.ensemblers, Ensembler)
        _check_list("ensemble_strategies", self.ensemble_strategies, Strategy)
        check_unique("ensemblers", [each.name for each in self.ensemblers])
        if self.evaluator is not None:
            check_instance("evaluator", self.evaluator, Evaluator)
        if self.report_materializer is not None:
            check_instance("report_materializer", self.report_materializer, ReportMaterializer)
        if self.metric_fn is not None:
            for name in inspect.signature(self.metric_fn).parameters:
                choices = ["features", "labels", "predictions"]
                choice("Each argument of metric_fn", name, choices)
        elif self.evaluator is not None:
            known = ["adanet_loss", "loss", *self.head.create_metrics()]
            choice("The evaluator's metric_name", self.evaluator.metric_name, known)


def _check_list(name: str, values: object, kind: type) -> None:
    if not isinstance(values, Sequence):
        raise ConfigError(f"{name} must be a list of {kind.__name__} objects, not {values!r}.")
    for value in values:
        check_instance(f"Each of {name}", value, kind)
