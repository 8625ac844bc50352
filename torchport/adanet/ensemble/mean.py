"""The plain average of the members' logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchport.adanet.ensemble.ensembler import Ensembler, for_head
from torchport.adanet.modules.ensemble import Ensemble, Mixture
from torchport.adanet.modules.member import Member
from torchport.adanet.subnetwork import Subnetwork
from torchport.heads import Logits
from torchport_compat.errors import ConfigError


@dataclass
class MeanEnsembler(Ensembler):
    """Averages the logits of all members. It has nothing to train and adds no penalty.

    Attributes:
        name: Unique among a search's ensemblers.
        add_mean_last_layer_predictions: Whether to predict `mean_last_layer` too.

    Example:
        >>> from torchport.adanet import Subnetwork
        >>> outputs = [Subnetwork(torch.ones(1), torch.tensor([logit])) for logit in (1.0, 3.0)]
        >>> MeanEnsembler().build_mixture([], None)(outputs)
        tensor([2.])
    """

    name: str = "mean"
    add_mean_last_layer_predictions: bool = False

    def build_mixture(
        self, members: Sequence[Member], previous_ensemble: Ensemble | None
    ) -> Mixture:
        mixture = MeanMixture(self.add_mean_last_layer_predictions)
        mixture.predictions([member.example for member in members])  # fails now if it ever would
        return mixture


class MeanMixture(Mixture):
    def __init__(self, predicts_last_layer: bool) -> None:
        super().__init__()
        self.predicts_last_layer = predicts_last_layer

    def forward(self, subnetworks: Sequence[Subnetwork]) -> Logits:
        return _mean("logits", [each.logits for each in subnetworks])

    def predictions(self, subnetworks: Sequence[Subnetwork]) -> dict[str, Tensor]:
        if not self.predicts_last_layer:
            return {}
        mean = _mean("last layers", [each.last_layer for each in subnetworks])
        if isinstance(mean, Tensor):
            return {"mean_last_layer": mean}
        return {f"mean_last_layer_{head}": value for head, value in mean.items()}


def _mean(what: str, values: Sequence[Logits]) -> Logits:
    def average(head: str | None) -> Tensor:
        tensors = [for_head(each, head) for each in values]
        if any(tensor.shape[1:] != tensors[0].shape[1:] for tensor in tensors):
            shapes = [list(tensor.shape[1:]) for tensor in tensors]
            raise ConfigError(
                f"To be averaged, {what} must have the same shape, but they have {shapes}."
            )
        return torch.stack(tensors).mean(0)

    first = values[0]
    return average(None) if isinstance(first, Tensor) else {head: average(head) for head in first}
