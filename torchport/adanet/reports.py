"""Reports: what generators learn about the subnetworks that were tried before."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from torchport.adanet.checks import check_reusable_input
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.files import write_text

Scalar = bool | int | float | str

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Report:
    """What a builder wants recorded about its subnetwork.

    Attributes:
        hparams: The settings it was built with: numbers, booleans or text.
        attributes: Other facts about it, likewise. They are read when the iteration ends.
        metrics: Functions `(subnetwork, labels) -> Tensor`, averaged over the materializer's data.

    Example:
        >>> def mean_logit(subnetwork, labels):
        ...     return subnetwork.logits.mean()
        >>> report = Report(hparams={"width": 8}, metrics={"mean_logit": mean_logit})
    """

    hparams: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    metrics: Mapping[str, Callable[[Any, Any], Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plain_values(self.hparams)
        plain_values(self.attributes)
        for name, metric in self.metrics.items():
            if not callable(metric):
                raise ConfigError(
                    f"The report's metric {name!r} must be a function of (subnetwork, labels). "
                    "Put fixed values under attributes."
                )


@dataclass(frozen=True)
class MaterializedReport:
    """A `Report` whose metrics have been measured.

    Attributes:
        iteration_number: The iteration that trained the subnetwork.
        name: The name of its builder.
        hparams, attributes: Those of the `Report`.
        metrics: The measured value of each metric.
        included_in_final_ensemble: Whether the subnetwork joined that iteration's winner.

    Example:
        >>> MaterializedReport(0, "linear", {"width": 8}, {}, {"accuracy": 0.9}).metrics
        {'accuracy': 0.9}
    """

    iteration_number: int
    name: str
    hparams: dict[str, Scalar]
    attributes: dict[str, Scalar]
    metrics: dict[str, Scalar]
    included_in_final_ensemble: bool = False


@dataclass(frozen=True)
class ReportMaterializer:
    """Measures every subnetwork's report at the end of each iteration.

    Attributes:
        input_fn: Returns the batches to measure on.
        steps: How many batches to use. By default, all.

    Example:
        >>> held_out = [(torch.eye(2), torch.tensor([0, 1]))]
        >>> materializer = ReportMaterializer(held_out, steps=1)
    """

    input_fn: Callable[..., Any] | Iterable[Any]
    steps: int | None = None

    def __post_init__(self) -> None:
        check_reusable_input(self.input_fn)
        optional_count("steps", self.steps)


def plain_values(values: Mapping[str, Any]) -> dict[str, Scalar]:
    """Turn scalar tensors and NumPy scalars into Python's own, and refuse anything else."""
    plain = {}
    for name, value in values.items():
        if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
            value = value.item()
        if type(value) not in (bool, int, float, str):
            raise ConfigError(
                f"A report holds numbers, booleans and text, but {name!r} is {value!r}."
            )
        plain[str(name)] = value
    return plain


def write_reports(folder: Path, reports: Sequence[MaterializedReport]) -> None:
    document = {"format_version": FORMAT_VERSION, "reports": [asdict(each) for each in reports]}
    write_text(folder / "iteration_reports.json", json.dumps(document, indent=1) + "\n")
