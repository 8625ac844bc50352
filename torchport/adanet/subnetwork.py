"""The search space: what a subnetwork returns, and who proposes subnetworks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.adanet.modules.ensemble import Ensemble
from torchport.adanet.modules.member import Subnetwork
from torchport.adanet.reports import MaterializedReport, Report
from torchport_compat.errors import ConfigError

__all__ = ["Builder", "Generator", "MaterializedReport", "Report", "SimpleGenerator", "Subnetwork"]


OptimizerFn = Callable[[list[nn.Parameter]], Optimizer]


class Builder(ABC):
    """Makes one subnetwork and says how it trains.

    Example:
        >>> class Linear(nn.Linear):
        ...     def forward(self, features):
        ...         return Subnetwork(features, super().forward(features), complexity=1.0)
        >>> class LinearBuilder(Builder):
        ...     name = "linear"
        ...
        ...     def build_subnetwork(self, features, logits_dimension, previous_ensemble):
        ...         return Linear(features.shape[1], logits_dimension)
        ...
        ...     def build_subnetwork_optimizer(self, parameters):
        ...         return torch.optim.SGD(parameters, lr=0.1)
        >>> features = torch.ones(1, 4)
        >>> LinearBuilder().build_subnetwork(features, 2, None)(features).logits.shape
        torch.Size([1, 2])
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """Unique within an iteration. A class attribute will do."""

    @abstractmethod
    def build_subnetwork(
        self, features: Any, logits_dimension: int, previous_ensemble: Ensemble | None
    ) -> nn.Module:
        """Return a new module whose `forward(features)` gives a `Subnetwork`.

        If `forward` also takes `previous_subnetworks`, it receives what each member of the
        previous ensemble returned for the same batch, and can build on their layers.

        Args:
            features: Ones, with the structure, shapes and types of a batch of features.
            logits_dimension: The width of the logits that the head expects.
            previous_ensemble: The last iteration's winner, or None in the first iteration.
        """

    @abstractmethod
    def build_subnetwork_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer | None:
        """Return the subnetwork's optimizer, or None to leave its weights as they are."""

    def build_subnetwork_loss(
        self, loss: Tensor, module: nn.Module, subnetwork: Subnetwork, labels: Any
    ) -> Tensor:
        """Return what the subnetwork minimizes, given the head's `loss`. Add penalties here."""
        return loss

    def build_mixture_weights_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer | None:
        """Return an optimizer for the mixture weights, for ensemblers that have none."""
        return None

    def build_subnetwork_report(self) -> Report | None:
        """Return what a `ReportMaterializer` should record, besides the head's metrics."""
        return None


class Generator(ABC):
    """Proposes each iteration's subnetworks.

    Example:
        >>> from torchport.adanet import simple_dnn
        >>> class Widening(Generator):
        ...     def generate_candidates(self, previous_ensemble, iteration_number, *reports):
        ...         width = 8 * 2**iteration_number
        ...         dnn = simple_dnn.Generator(optimizer=torch.optim.Adam, layer_size=width)
        ...         return dnn.generate_candidates(previous_ensemble, iteration_number, *reports)
        >>> len(Widening().generate_candidates(None, 0, [], []))
        2
    """

    @abstractmethod
    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[Builder]:
        """Return this iteration's builders.

        A saved search is rebuilt by calling this again, so the same arguments must give the same
        builders. The global random generators of Python, NumPy and torch are seeded for the call.

        Args:
            previous_ensemble: The last iteration's winner, or None in the first iteration.
            iteration_number: Counted from 0.
            previous_ensemble_reports: The reports of the subnetworks in `previous_ensemble`.
            all_reports: Every report so far. Both lists need a `ReportMaterializer`.
        """


class SimpleGenerator(Generator):
    """Proposes the same builders in every iteration.

    Args:
        subnetwork_builders: The builders. There must be at least one.

    Example:
        >>> from torchport.adanet import simple_dnn
        >>> generator = simple_dnn.Generator(optimizer=torch.optim.Adam)
        >>> builders = generator.generate_candidates(None, 0, [], [])
        >>> SimpleGenerator(builders).generate_candidates(None, 5, [], []) == list(builders)
        True
    """

    def __init__(self, subnetwork_builders: Sequence[Builder]) -> None:
        self._builders = list(subnetwork_builders)
        if not self._builders:
            raise ConfigError("subnetwork_builders is empty. Give at least one Builder.")

    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[Builder]:
        return self._builders
