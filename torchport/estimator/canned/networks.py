"""The networks of the canned estimators, from features to logits."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from torchport.feature_column.base import Column, SharedIds
from torchport.feature_column.features import Features
from torchport.feature_column.layers import DenseFeatures, LinearModel
from torchport.nn import BatchNorm1d, Dense
from torchport.nn.activations import Activation, find_activation
from torchport_compat.checks import count, number, switch
from torchport_compat.errors import ConfigError


class HiddenLayer(nn.Module):
    """A dense layer, its activation, dropout and batch norm, in TensorFlow's order."""

    def __init__(
        self, inputs: int, units: int, activation: Activation, dropout: float, batch_norm: bool
    ) -> None:
        super().__init__()
        self.dense, self.activation = Dense(inputs, units), activation
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.batch_norm = BatchNorm1d(units, momentum=0.999) if batch_norm else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.activation(self.dense(x))
        x = x if self.dropout is None else self.dropout(x)
        return x if self.batch_norm is None else self.batch_norm(x)


class DNN(nn.Module):
    """Dense columns, hidden layers and the logits."""

    def __init__(
        self,
        feature_columns: Iterable[Column],
        hidden_units: Iterable[int],
        units: int,
        activation_fn: str | Activation | None = torch.relu,
        dropout: float | None = None,
        batch_norm: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(hidden_units, Iterable):
            raise ConfigError(
                f"hidden_units must be a list such as [64, 32], not {hidden_units!r}."
            )
        rate = 0.0 if dropout is None else number("dropout", dropout, least=0, below=1)
        options = (find_activation(activation_fn), rate, switch("batch_norm", batch_norm))
        self.input_layer = DenseFeatures(feature_columns, sparse=True)
        self.hidden, width = nn.Sequential(), self.input_layer.out_features
        for size in hidden_units:
            self.hidden.append(HiddenLayer(width, width := count("hidden_units", size), *options))
        self.logits = Dense(width, units)

    def forward(self, features: Features) -> Tensor:
        logits: Tensor = self.logits(self.hidden(self.input_layer(features)))
        return logits


class CannedNetwork(nn.Module):
    """The sum of the logits of a DNN and of a linear model. Either may be absent."""

    def __init__(self, dnn: DNN | None = None, linear: LinearModel | None = None) -> None:
        super().__init__()
        self.dnn, self.linear = dnn, linear

    @property
    def columns(self) -> list[Column]:
        layers = [None if self.dnn is None else self.dnn.input_layer, self.linear]
        return [column for layer in layers if layer is not None for column in layer.columns]

    def parts(self) -> dict[str, list[nn.Parameter]]:
        """The parameters of "dnn" and "linear". A table that they share is the DNN's."""
        parts: dict[str, list[nn.Parameter]] = {}
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                parts.setdefault(name.partition(".")[0], []).append(parameter)
        return parts

    def forward(self, features: Features) -> Tensor:
        features = SharedIds(features) if isinstance(features, dict) else features
        logits: list[Tensor] = [part(features) for part in self.children()]
        return sum(logits[1:], logits[0])
