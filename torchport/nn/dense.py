"""The dense layer, and the flatten that usually comes before it."""

import torch
from torch import Tensor, nn

from torchport.nn.initializers import Initializer, initialize
from torchport.nn.regularizers import Regularizer, add_regularizers


class Dense(nn.Linear):
    """`nn.Linear` with TensorFlow's initializers and regularizers.

    Args:
        in_features, out_features, bias, device, dtype: As in `nn.Linear`.
        kernel_initializer: TensorFlow's name for one, or a function that fills `weight` in place.
        bias_initializer: The same for `bias`.
        kernel_regularizer: A penalty on `weight`, such as `L2(1e-4)`.
        bias_regularizer: A penalty on `bias`.

    Example:
        >>> Dense(2, 1, kernel_initializer="ones")(torch.tensor([3.0, 4.0])).item()
        7.0
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer | None = None,
        bias_regularizer: Regularizer | None = None,
    ) -> None:
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer
        super().__init__(in_features, out_features, bias, device, dtype)
        add_regularizers(self, weight=kernel_regularizer, bias=bias_regularizer)

    def reset_parameters(self) -> None:
        initialize(self.weight, self.kernel_initializer)
        initialize(self.bias, self.bias_initializer)


class Flatten(nn.Flatten):
    """Flatten `[batch, channels, *space]` in TensorFlow's order, with the channels last.

    The next dense layer then has its inputs in the order of TensorFlow's kernel. On a tensor in
    `torch.channels_last` memory format this copies nothing.

    Example:
        >>> Flatten()(torch.tensor([[[1, 2], [3, 4]]]))  # two channels of length 2
        tensor([[1, 3, 2, 4]])
    """

    def __init__(self) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        return input.unsqueeze(1) if input.dim() == 1 else input.movedim(1, -1).flatten(1)
