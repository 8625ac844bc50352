"""Finding the logits behind a probability.

Given the output of a softmax or a sigmoid, TensorFlow's cross-entropies step back through the
graph and use its input. Without that, a confidently wrong prediction has a clipped loss and no
gradient, and a run leaves TensorFlow's curve. Eager torch has no graph to step back through, so
the input is noted as the operation runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SOFTMAXES = {torch.softmax, Tensor.softmax, torch.nn.functional.softmax, torch.special.softmax}
_SIGMOIDS = {torch.sigmoid, Tensor.sigmoid, torch.special.expit}
_NOTE = "_torchport_logits"


class keep_logits(TorchFunctionMode):
    """Within this context, softmax and sigmoid remember their input for the cross-entropies.

    `Model` enters it by itself.

    Example:
        >>> from torchport.metrics import get_loss
        >>> with keep_logits():
        ...     probabilities = torch.softmax(torch.tensor([[0.0, 200.0]]), -1)
        >>> get_loss("ce")(torch.tensor([[1.0, 0.0]]), probabilities)  # 16.1 without
        tensor(200.)
    """

    noted_any = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if args and (func in _SOFTMAXES or func in _SIGMOIDS):
            axis = args[1] if len(args) > 1 else kwargs.get("dim")
            if func in _SIGMOIDS or (axis is not None and result.ndim):
                setattr(result, _NOTE, (args[0], None if axis is None else axis % result.ndim))
                self.noted_any = True
        return result


def has_logits(probabilities: Tensor) -> bool:
    """Whether a softmax or a sigmoid made this tensor under `keep_logits`."""
    return hasattr(probabilities, _NOTE)


def detached(probabilities: Tensor) -> Tensor:
    """`probabilities.detach()`, which still knows its logits."""
    result = probabilities.detach()
    if has_logits(probabilities):
        logits, axis = getattr(probabilities, _NOTE)
        setattr(result, _NOTE, (logits.detach(), axis))
    return result


def softmax_logits(probabilities: Tensor, axis: int) -> Tensor | None:
    """The input of the softmax over `axis` that made this tensor, if it is known."""
    logits, noted_axis = getattr(probabilities, _NOTE, (None, None))
    return logits if noted_axis == axis % probabilities.ndim else None


def sigmoid_logits(probabilities: Tensor) -> Tensor | None:
    """The input of the sigmoid that made this tensor, if it is known."""
    logits, noted_axis = getattr(probabilities, _NOTE, (None, None))
    return logits if noted_axis is None else None
