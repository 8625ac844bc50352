"""Batch normalization with TensorFlow's settings and moving statistics."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchport.nn.batch_statistics import has_peers, normalize_batch
from torchport.nn.regularizers import Regularizer, add_regularizers
from torchport_compat import checks
from torchport_compat.torch_utils.torch_internals import BatchNormBase, check_input_axes

# TensorFlow raises a smaller epsilon to this one for its fused kernel, as cuDNN once required.
_MIN_FUSED_EPSILON = 1.001e-5


class BatchNorm(BatchNormBase):
    """What `BatchNorm1d`, `BatchNorm2d` and `BatchNorm3d` share."""

    momentum: float
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        fused: bool | None = None,
        gamma_regularizer: Regularizer | None = None,
        beta_regularizer: Regularizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        momentum = checks.number("momentum", momentum, least=0, most=1)
        epsilon = checks.number("epsilon", epsilon, above=0)
        self.fused = isinstance(self, nn.BatchNorm2d) if fused is None else fused
        self.synchronized = False
        epsilon = max(epsilon, _MIN_FUSED_EPSILON) if self.fused else epsilon
        super().__init__(num_features, epsilon, 1 - momentum, device=device, dtype=dtype)
        self.affine = center or scale
        if not scale:
            self.register_parameter("weight", None)
        if not center:
            self.register_parameter("bias", None)
        add_regularizers(self, weight=gamma_regularizer, bias=beta_regularizer)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, input: Tensor, training: bool | Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Normalize.

        Args:
            input: `[batch, channels, *space]`.
            training: Whether to use the batch's statistics. By default, the layer's mode says.
            mask: `[batch, *space]` booleans that say which positions count in those statistics.
        """
        check_input_axes(self, input)
        mean, variance, rate = self.running_mean, self.running_var, self.momentum
        if not (self.training if training is None else training):
            return F.batch_norm(input, mean, variance, self.weight, self.bias, False, 0, self.eps)
        if self.training:
            self.num_batches_tracked.add_(1)
        else:  # an evaluation changes nothing
            mean, variance = mean.clone(), variance.clone()
        count = input.numel() // input.shape[1]
        joined = self.synchronized and has_peers()
        # XLA's kernel, unlike the others, leaves out Bessel's correction.
        # ONNX's optimizer folds any batch norm into a convolution, by its moving statistics.
        is_special = joined or count < 2 or mask is not None
        if is_special or torch.compiler.is_exporting() or input.device.type == "xla":
            return normalize_batch(
                input, mean, variance, self.weight, self.bias, rate, self.eps,
                bessel=self.fused, joined=joined, mask=mask,
            )  # fmt: skip
        if self.fused:
            return F.batch_norm(input, mean, variance, self.weight, self.bias, True, rate, self.eps)
        # torch's kernel always applies Bessel's correction, so take its update apart and undo that.
        update = torch.zeros_like(variance)
        output = F.batch_norm(input, mean, update, self.weight, self.bias, True, rate, self.eps)
        variance.mul_(1 - rate).add_(update, alpha=(count - 1) / count)
        return output

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, momentum={1 - self.momentum:g}, epsilon={self.eps:g}, "
            f"center={self.bias is not None}, scale={self.weight is not None}, fused={self.fused}"
        )


class BatchNorm1d(BatchNorm, nn.BatchNorm1d):
    """`nn.BatchNorm1d` with TensorFlow's arithmetic. It takes the arguments of `BatchNorm2d`.

    Example:
        >>> layer = BatchNorm1d(1, momentum=0.9)
        >>> _ = layer(torch.ones(2, 1, 3))
        >>> layer.running_mean
        tensor([0.1000])
    """


class BatchNorm2d(BatchNorm, nn.BatchNorm2d):
    """`nn.BatchNorm2d` with the arguments and arithmetic of `tf.layers.batch_normalization`.

    The attributes `momentum` and `eps` keep torch's meaning, for code that reads any batch norm.

    Args:
        num_features: The number of channels.
        momentum: TensorFlow's: `moving = momentum * moving + (1 - momentum) * batch`.
        epsilon: Added to the variance.
        center: Whether to learn an offset, beta (`bias`).
        scale: Whether to learn a factor, gamma (`weight`).
        fused: Whether the moving variance takes Bessel's correction, as in TensorFlow's fused
            kernel. By default it does for images only, as in `tf.layers`.
        gamma_regularizer: A penalty on `weight`.
        beta_regularizer: A penalty on `bias`.
        device, dtype: Those of the parameters, as in torch.

    Example:
        >>> layer = BatchNorm2d(1, momentum=0.9)
        >>> _ = layer(torch.ones(2, 1, 3, 3))
        >>> layer.running_mean
        tensor([0.1000])
    """


class BatchNorm3d(BatchNorm, nn.BatchNorm3d):
    """`nn.BatchNorm3d` with TensorFlow's arithmetic. It takes the arguments of `BatchNorm2d`.

    Example:
        >>> layer = BatchNorm3d(1, momentum=0.9)
        >>> _ = layer(torch.ones(2, 1, 3, 3, 3))
        >>> layer.running_mean
        tensor([0.1000])
    """
