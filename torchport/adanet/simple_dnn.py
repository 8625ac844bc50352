"""A search over fully connected networks, which offers one more layer in each iteration."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from torchport.adanet import subnetwork
from torchport.adanet.checks import check_optimizer_fn
from torchport.adanet.ensemble import Ensemble
from torchport.adanet.reports import MaterializedReport, Report
from torchport.adanet.subnetwork import OptimizerFn, Subnetwork
from torchport_compat.checks import count, number
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import derive_seed

__all__ = ["Generator"]


@dataclass(frozen=True, kw_only=True)
class Generator(subnetwork.Generator):
    """Proposes two networks: one as deep as the newest member, and one a layer deeper.

    Hidden layers use ReLU. A network's complexity is the square root of its depth.

    Attributes:
        optimizer: A function from parameters to an optimizer.
        layer_size: The width of each hidden layer.
        initial_num_layers: The first iteration's smaller depth. 0 is a linear model.
        learn_mixture_weights: Whether `optimizer` also trains the mixture weights.
        dropout: The fraction of hidden units to drop in training.
        seed: Fixes the initial weights.
        feature_columns: The keys to use when features are a dictionary. By default, all. They are
            flattened and joined in sorted order, as TensorFlow's numeric columns are.

    Example:
        >>> generator = Generator(optimizer=torch.optim.Adam)
        >>> [builder.name for builder in generator.generate_candidates(None, 0, [], [])]
        ['linear', '1_layer_dnn']
    """

    optimizer: OptimizerFn
    layer_size: int = 32
    initial_num_layers: int = 0
    learn_mixture_weights: bool = False
    dropout: float = 0.0
    seed: int | None = None
    feature_columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_optimizer_fn("optimizer", self.optimizer)
        for name, least in (("layer_size", 1), ("initial_num_layers", 0)):
            object.__setattr__(self, name, count(name, getattr(self, name), least))
        number("dropout", self.dropout, least=0, below=1)
        columns = self.feature_columns
        if columns is not None and (isinstance(columns, str) or not columns):
            raise ConfigError(f"feature_columns must be a list of keys, or None, not {columns!r}.")

    def generate_candidates(
        self,
        previous_ensemble: Ensemble | None,
        iteration_number: int,
        previous_ensemble_reports: Sequence[MaterializedReport],
        all_reports: Sequence[MaterializedReport],
    ) -> Sequence[subnetwork.Builder]:
        depth = self.initial_num_layers
        if previous_ensemble is not None:
            depth = previous_ensemble.subnetworks[-1].shared["num_layers"]
        return [_Builder(self, layers, iteration_number) for layers in (depth, depth + 1)]


class SimpleDNN(nn.Module):
    """Dense layers between consecutive `widths`, with ReLU and dropout after all but the last."""

    def __init__(self, widths: Sequence[int], dropout: float, columns: list[str] | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = dropout
        self.columns = columns

    def forward(self, features: Any) -> Subnetwork:
        *hidden, output = self.layers
        x = _input_layer(features, self.columns, cast(nn.Linear, output).weight.dtype)
        for layer in hidden:
            x = layer(x).relu()
            if self.dropout:
                x = F.dropout(x, self.dropout, self.training)
        return Subnetwork(x, output(x), math.sqrt(len(hidden)), {"num_layers": len(hidden)})


@dataclass(frozen=True)
class _Builder(subnetwork.Builder):
    settings: Generator
    num_layers: int
    iteration_number: int

    @property
    def name(self) -> str:
        return f"{self.num_layers}_layer_dnn" if self.num_layers else "linear"

    def build_subnetwork(
        self, features: Any, logits_dimension: int, previous_ensemble: Ensemble | None
    ) -> nn.Module:
        settings = self.settings
        columns = _columns(features, settings.feature_columns)
        inputs = _input_layer(features, columns, torch.float32).shape[1]
        widths = [inputs, *[settings.layer_size] * self.num_layers, logits_dimension]
        network = SimpleDNN(widths, settings.dropout, columns)
        random = None
        if settings.seed is not None:
            seed = derive_seed(settings.seed, self.iteration_number, self.name)
            random = torch.Generator().manual_seed(seed)
        for parameter in network.parameters():
            if parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter, generator=random)
            else:
                nn.init.zeros_(parameter)
        return network

    def build_subnetwork_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        return self.settings.optimizer(parameters)

    def build_mixture_weights_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer | None:
        return self.settings.optimizer(parameters) if self.settings.learn_mixture_weights else None

    def build_subnetwork_report(self) -> Report:
        return Report({"num_layers": self.num_layers, "layer_size": self.settings.layer_size})


def _columns(features: Any, wanted: Sequence[str] | None) -> list[str] | None:
    if isinstance(features, Tensor) and wanted is None:
        return None
    if not isinstance(features, Mapping):
        expected = "a dictionary" if wanted else "a tensor or a dictionary of tensors"
        raise ConfigError(
            f"simple_dnn needs {expected} as features, not {type(features).__name__}."
        )
    columns = sorted(wanted or features)
    for key in columns:
        if not isinstance(features.get(key), Tensor):
            raise ConfigError(
                f"The features have no tensor called {key!r}. Set feature_columns to the numeric "
                f"ones among {sorted(features)}."
            )
    return columns


def _input_layer(features: Any, columns: list[str] | None, dtype: torch.dtype) -> Tensor:
    if columns is not None:
        return torch.cat([_input_layer(features[key], None, dtype) for key in columns], dim=1)
    flat: Tensor = features.flatten(1) if features.ndim > 1 else features.unsqueeze(1)
    return flat.to(dtype)
