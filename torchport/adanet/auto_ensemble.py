"""A search over a pool of ordinary modules."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from torch.optim import Optimizer

from torchport import optim
from torchport.adanet.checks import check_optimizer_fn
from torchport.adanet.ensemble import Ensemble
from torchport.adanet.estimator import Estimator
from torchport.adanet.reports import MaterializedReport
from torchport.adanet.subnetwork import Builder, Generator, OptimizerFn, Subnetwork
from torchport.heads import Head, Logits
from torchport.nn import regularization_loss
from torchport_compat.checks import check_instance
from torchport_compat.errors import ConfigError


@runtime_checkable
class CandidateSource(Protocol):
    def as_candidate(self) -> tuple[nn.Module, OptimizerFn, str]:
        """Its network, its optimizer and the reduction of its loss."""


Entry = nn.Module | CandidateSource | tuple[nn.Module, OptimizerFn | None]
Pool = Mapping[str, Entry] | Sequence[Entry]
Extractor = Callable[[Any], Logits]


def _adam(parameters: list[nn.Parameter]) -> Optimizer:
    return optim.create("AdamOptimizer", parameters, learning_rate=0.001)


class AutoEnsembleEstimator(Estimator):
    """Learns which modules of a pool to ensemble. Each iteration trains a copy of each.

    A copy starts from the module's own weights. Once the ensemble holds one, the trainable layers
    of further copies draw new weights, since the same start would only lead to the same member.

    Args:
        head: The task.
        candidate_pool: Modules from features to logits, in a list or by name. A pair
            `(module, optimizer)` has its own optimizer, and is not trained if that is None. A
            canned estimator brings its own optimizer and loss reduction. The pool may also be a
            function of the iteration's number, and then its weights are never reinitialized.
        max_iteration_steps: The steps in one iteration.
        optimizer: A function from parameters to an optimizer. By default, Adam at 0.001.
        logits_fn: Picks the logits out of a module's output.
        last_layer_fn: Picks out the last layer, for matrix weights. By default, the logits.
        **options: Those of `Estimator`. Every module has a complexity of 0.

    Example:
        >>> from torchport.adanet import MultiClassHead
        >>> pool, data = {"linear": nn.Linear(2, 2)}, [(torch.eye(2), torch.tensor([0, 1]))]
        >>> estimator = AutoEnsembleEstimator(MultiClassHead(2), pool, 2, verbose=False)
        >>> estimator.train(data, steps=2).ensemble().name
        't0_linear_grow_complexity_regularized'
    """

    def __init__(
        self,
        head: Head,
        candidate_pool: Pool | Callable[[int], Pool],
        max_iteration_steps: int,
        *,
        optimizer: OptimizerFn = _adam,
        logits_fn: Extractor | None = None,
        last_layer_fn: Extractor | None = None,
        **options: Any,
    ) -> None:
        generator = _PoolGenerator(candidate_pool, optimizer, logits_fn, last_layer_fn, head)
        super().__init__(head, generator, max_iteration_steps, **options)


class PoolMember(nn.Module):
    """Presents an ordinary module as a subnetwork."""

    def __init__(
        self, network: nn.Module, logits_fn: Extractor | None, last_layer_fn: Extractor | None
    ) -> None:
        super().__init__()
        self.network, self.logits_fn, self.last_layer_fn = network, logits_fn, last_layer_fn

    def forward(self, features: Any) -> Subnetwork:
        output = self.network(features)
        logits = output if self.logits_fn is None else self.logits_fn(output)
        if not isinstance(logits, Tensor | dict):
            raise ConfigError(
                f"{type(self.network).__name__} returns a {type(logits).__name__}. Give a "
                "logits_fn that picks the logits out of it."
            )
        return Subnetwork(self.last_layer_fn(output) if self.last_layer_fn else logits, logits)


@dataclass(frozen=True)
class _PoolBuilder(Builder):
    label: str
    template: PoolMember
    optimizer: OptimizerFn | None
    varies: bool
    batch_power: int  # 1 turns the head's mean loss into a sum, and -1 its sum into a mean

    @property
    def name(self) -> str:
        return self.label

    def build_subnetwork(
        self, features: Any, logits_dimension: int, previous_ensemble: Ensemble | None
    ) -> nn.Module:
        module = deepcopy(self.template)
        members = previous_ensemble.subnetworks if previous_ensemble else ()
        if self.varies and any(member.name == self.name for member in members):
            _draw_new_weights(module)
        return module

    def build_subnetwork_loss(
        self, loss: Tensor, module: nn.Module, subnetwork: Subnetwork, labels: Any
    ) -> Tensor:
        if self.batch_power:
            loss = loss * labels.numel() ** self.batch_power
        penalty = regularization_loss(module)
        return loss if penalty is None else loss + penalty

    def build_subnetwork_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer | None:
        return None if self.optimizer is None else self.optimizer(parameters)


@dataclass(frozen=True)
class _PoolGenerator(Generator):
    pool: Pool | Callable[[int], Pool]
    optimizer: OptimizerFn
    logits_fn: Extractor | None
    last_layer_fn: Extractor | None
    head: Head

    def __post_init__(self) -> None:
        check_optimizer_fn("optimizer", self.optimizer)
        if isinstance(self.pool, nn.Module) or not callable(self.pool):
            self._builders(self.pool)

    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[Builder]:
        return self._builders(self.pool(iteration_number) if callable(self.pool) else self.pool)

    def _builders(self, pool: object) -> list[Builder]:
        if not isinstance(pool, Mapping | list | tuple) or not pool:
            raise ConfigError(
                "candidate_pool must be a list or a dictionary of at least one module, not "
                f"{type(pool).__name__ if pool else 'empty'}."
            )
        builders: list[Builder] = []
        for key in sorted(pool) if isinstance(pool, Mapping) else range(len(pool)):
            entry, power = pool[key], 0
            kind = type(entry[0] if isinstance(entry, tuple) else entry).__name__
            if isinstance(entry, CandidateSource):
                network, own_optimizer, reduction = entry.as_candidate()
                entry = (network, own_optimizer)
                power = (reduction == "sum") - (getattr(self.head, "loss_reduction", "") == "sum")
            module, optimizer = entry if isinstance(entry, tuple) else (entry, self.optimizer)
            check_instance(f"candidate_pool[{key!r}]", module, nn.Module)
            if optimizer is not None:
                check_optimizer_fn(f"The optimizer of candidate_pool[{key!r}]", optimizer)
            name = str(key) if isinstance(pool, Mapping) else f"{kind}{key}"
            template = PoolMember(module, self.logits_fn, self.last_layer_fn)
            varies = optimizer is not None and not callable(self.pool)
            builders.append(_PoolBuilder(name, template, optimizer, varies, power))
        return builders


def _draw_new_weights(module: nn.Module) -> None:
    """Inner layers go first, so that a module's own `reset_parameters` has the last word."""
    for child in module.children():
        _draw_new_weights(child)
    weights, reset = list(module.parameters()), getattr(module, "reset_parameters", None)
    if reset is not None and weights and all(weight.requires_grad for weight in weights):
        reset()
