"""Learned mixture weights, with a penalty on the complexity of the members that they use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn

from torchport.adanet.checks import check_optimizer_fn
from torchport.adanet.ensemble.ensembler import Ensembler, for_head
from torchport.adanet.modules.ensemble import Ensemble, Mixture
from torchport.adanet.modules.member import Member
from torchport.adanet.subnetwork import OptimizerFn, Subnetwork
from torchport.heads import Logits
from torchport_compat.checks import choice, number
from torchport_compat.errors import ConfigError


class MixtureWeightType(StrEnum):
    """A member's weight: a number, one for each logit, or a matrix applied to its last layer."""

    SCALAR = "scalar"
    VECTOR = "vector"
    MATRIX = "matrix"


@dataclass
class ComplexityRegularizedEnsembler(Ensembler):
    """AdaNet's own ensembler (Cortes et al., 2017).

        logits = bias + sum(w[j] * h[j])
        adanet_loss = loss + sum((adanet_lambda * complexity[j] + adanet_beta) * |w[j]|_1)

    Attributes:
        optimizer: A function from parameters to the optimizer of the weights and the bias.
        mixture_weight_type: "scalar" or "vector" weights start at 1/N, and "matrix" ones at 0.
        mixture_weight_initializer: Fills one member's weight in place, like `nn.init.ones_`.
        warm_start_mixture_weights: Whether earlier members start with their previous weights. The
            bias does too, if all of them are kept.
        adanet_lambda: The penalty for each unit of complexity.
        adanet_beta: The penalty that applies whatever the complexity.
        use_bias: Whether the bias trains.
        name: Unique among a search's ensemblers.

    Example:
        >>> ensembler = ComplexityRegularizedEnsembler(
        ...     optimizer=torch.optim.Adam, mixture_weight_type="vector", adanet_lambda=0.01
        ... )
    """

    optimizer: OptimizerFn | None = None
    mixture_weight_type: str = MixtureWeightType.SCALAR
    mixture_weight_initializer: Callable[[Tensor], object] | None = None
    warm_start_mixture_weights: bool = False
    adanet_lambda: float = 0.0
    adanet_beta: float = 0.0
    use_bias: bool = False
    name: str = "complexity_regularized"

    def __post_init__(self) -> None:
        if self.optimizer is not None:
            check_optimizer_fn("optimizer", self.optimizer)
        choice("mixture_weight_type", self.mixture_weight_type, MixtureWeightType)
        number("adanet_lambda", self.adanet_lambda, least=0)
        number("adanet_beta", self.adanet_beta, least=0)

    def build_mixture(
        self, members: Sequence[Member], previous_ensemble: Ensemble | None
    ) -> Mixture:
        mixture = WeightedMixture([member.example for member in members], self)
        with torch.no_grad():
            if self.mixture_weight_initializer is not None:
                for part in mixture.parts:
                    for weight in part.member_weights():
                        self.mixture_weight_initializer(weight)
            if self.warm_start_mixture_weights and previous_ensemble is not None:
                _warm_start(mixture, members, previous_ensemble)
        return mixture


class WeightedSum(nn.Module):
    """One head's mixture. The members' weights are rows of one parameter, so they step as one."""

    bias: Tensor
    row_gammas: Tensor

    def __init__(
        self,
        head: str | None,
        examples: Sequence[Subnetwork],
        settings: ComplexityRegularizedEnsembler,
    ) -> None:
        super().__init__()
        self.head = head
        self.kind = MixtureWeightType(settings.mixture_weight_type)
        self.adanet_lambda, self.adanet_beta = settings.adanet_lambda, settings.adanet_beta
        width = for_head(examples[0].logits, head).shape[-1]
        if self.kind == MixtureWeightType.MATRIX:
            self.rows = [_last_layer_width(each, head) for each in examples]
            weight = torch.zeros(sum(self.rows), width)
        else:
            self.rows = [1] * len(examples)
            columns = 1 if self.kind == MixtureWeightType.SCALAR else width
            weight = torch.full((len(examples), columns), 1 / len(examples))
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(width), requires_grad=settings.use_bias)
        self._complexities = [float(each.complexity) for each in examples]
        self.register_buffer("row_gammas", self._row_gammas(examples), persistent=False)

    def forward(self, subnetworks: Sequence[Subnetwork]) -> Tensor:
        if self.kind == MixtureWeightType.MATRIX:
            layers = torch.cat([for_head(each.last_layer, self.head) for each in subnetworks], -1)
            return layers @ self.weight + self.bias
        logits = torch.stack([for_head(each.logits, self.head) for each in subnetworks], -2)
        return (logits * self.weight).sum(-2) + self.bias

    def penalty(self, subnetworks: Sequence[Subnetwork]) -> Tensor:
        unchanged = all(
            not isinstance(each.complexity, Tensor) and each.complexity == known
            for each, known in zip(subnetworks, self._complexities, strict=True)
        )
        gammas = self.row_gammas if unchanged else self._row_gammas(subnetworks)
        return (self.weight.abs() * gammas).sum()

    def member_weights(self) -> list[Tensor]:
        """Views of each member's weight: `[]`, `[logits]` or `[last layer, logits]`."""
        blocks = torch.split(self.weight.detach(), self.rows)
        if self.kind == MixtureWeightType.MATRIX:
            return list(blocks)
        return [each[0, 0] if self.kind == MixtureWeightType.SCALAR else each[0] for each in blocks]

    def _row_gammas(self, subnetworks: Sequence[Subnetwork]) -> Tensor:
        rows = [
            torch.as_tensor(each.complexity).to(self.weight).expand(count, 1)
            for each, count in zip(subnetworks, self.rows, strict=True)
        ]
        return self.adanet_lambda * torch.cat(rows) + self.adanet_beta


class WeightedMixture(Mixture):
    """A `WeightedSum` for each head that has logits of its own, in the order of their names."""

    def __init__(
        self, examples: Sequence[Subnetwork], settings: ComplexityRegularizedEnsembler
    ) -> None:
        super().__init__()
        logits = examples[0].logits
        heads = [None] if isinstance(logits, Tensor) else sorted(logits)
        self.parts = tuple(WeightedSum(head, examples, settings) for head in heads)
        self.sums = nn.ModuleList(self.parts)
        self._penalized = bool(settings.adanet_lambda or settings.adanet_beta)

    def forward(self, subnetworks: Sequence[Subnetwork]) -> Logits:
        return self._by_head([part(subnetworks) for part in self.parts])

    def penalty(self, subnetworks: Sequence[Subnetwork]) -> Tensor | None:
        if not self._penalized:
            return None
        first, *others = (part.penalty(subnetworks) for part in self.parts)
        return sum(others, first)

    def member_weight(self, index: int) -> Logits:
        return self._by_head([part.member_weights()[index] for part in self.parts])

    @property
    def bias(self) -> Logits:
        return self._by_head([part.bias.detach() for part in self.parts])

    def _by_head(self, values: list[Tensor]) -> Logits:
        if self.parts[0].head is None:
            return values[0]
        return {str(part.head): value for part, value in zip(self.parts, values, strict=True)}


def _warm_start(mixture: WeightedMixture, members: Sequence[Member], previous: Ensemble) -> None:
    source = previous.mixture
    if not isinstance(source, WeightedMixture) or source.parts[0].kind != mixture.parts[0].kind:
        return  # another ensembler won, and its weights mean something else
    for part, old in zip(mixture.parts, source.parts, strict=False):
        trained = dict(zip(previous.subnetworks, old.member_weights(), strict=True))
        for member, weight in zip(members, part.member_weights(), strict=True):
            if member in trained:
                weight.copy_(trained[member])
        if trained.keys() <= set(members):
            part.bias.copy_(old.bias)


def _last_layer_width(example: Subnetwork, head: str | None) -> int:
    if head is None and not isinstance(example.last_layer, Tensor):
        raise ConfigError("Where a subnetwork's logits are a tensor, its last_layer must be too.")
    layer, logits = for_head(example.last_layer, head), for_head(example.logits, head)
    if layer.shape[:-1] != logits.shape[:-1]:
        raise ConfigError(
            f"Matrix weights cannot turn a last layer of shape {list(layer.shape)} into logits of "
            f"shape {list(logits.shape)}. Flatten or pool it, or use scalar or vector weights."
        )
    return layer.shape[-1]
