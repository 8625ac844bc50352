"""Making a module's batch norms see the batches of all processes."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from torchport.nn.batch_norm import BatchNorm
from torchport.nn.batch_statistics import has_peers, normalize_batch
from torchport.nn.replacing import Replacing
from torchport_compat.torch_utils.torch_internals import BatchNormBase


def synchronize_batch_norm(module: nn.Module) -> nn.Module:
    """Make every batch norm in `module` train on the statistics of all processes' batches.

    Several processes then compute what one would on the joined batch. Unlike
    `nn.SyncBatchNorm`, this works on a CPU, and changes no layer's class, parameters or
    `state_dict`. It has no effect in evaluation mode or without a process group. In training
    mode, every process must call the same batch norms in the same order.

    Args:
        module: Any module. Both torchport's and torch's batch norms are covered.

    Returns:
        `module`, which is changed in place.

    Example:
        >>> net = synchronize_batch_norm(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)))
        >>> net(torch.rand(3, 4)).shape
        torch.Size([3, 2])
    """
    for layer in module.modules():
        if isinstance(layer, BatchNorm):
            layer.synchronized = True
        elif isinstance(layer, BatchNormBase) and not isinstance(layer, nn.SyncBatchNorm):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
    return module


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (layer.training and has_peers()):
        return type(layer).forward(layer, *args, **kwargs)
    # Only the kernel is replaced, so a subclass keeps whatever else its forward does.
    with Replacing({F.batch_norm: _joined_batch_norm}):
        return type(layer).forward(layer, *args, **kwargs)


def _joined_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    tensors = (input, running_mean, running_var, weight, bias)
    if not training:
        return F.batch_norm(*tensors, eps=eps)
    return normalize_batch(*tensors, momentum, eps, bessel=True, joined=True)
