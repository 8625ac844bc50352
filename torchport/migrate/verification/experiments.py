"""Changes to one layer that would mend a common slip. A cause is named only if its change does."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchport.migrate.verification.activations import CapturedTensor
from torchport.migrate.verification.pairing import TensorPair
from torchport.nn import Resize
from torchport.nn.padding import same_margins, window_spans
from torchport_compat.torch_utils.state import preserve_state
from torchport_compat.torch_utils.torch_internals import ConvBase

Change = Callable[[], AbstractContextManager[Any]]
Experiment = tuple[str, Change]

_USUAL_EPSILONS = (1e-3, 1e-5, 1e-6, 1e-12)
_MAX_POOLS = nn.MaxPool1d | nn.MaxPool2d | nn.MaxPool3d


def experiments(pair: TensorPair, earlier: Sequence[CapturedTensor]) -> Iterator[Experiment]:
    """Each cause that could apply to the pair's layer, with the change that tests it."""
    layer: Any = pair.source.layer if pair.source else None
    if isinstance(ours := getattr(layer, "eps", None), float):
        recorded = [
            op["epsilon"] for op in pair.recorded.ops if isinstance(op.get("epsilon"), float)
        ]
        for epsilon in dict.fromkeys([*recorded, *_USUAL_EPSILONS]):
            cause = f"TensorFlow's epsilon is {epsilon:g}, and the module's is {ours:g}."
            yield cause, partial(_setting, layer, "eps", epsilon)
    if isinstance(layer, ConvBase | _MAX_POOLS) and not isinstance(layer.padding, str):
        cause = (
            "With a stride, SAME padding puts its odd row and column at the end, and torch's "
            f'padding does not. Use torchport.nn.{type(layer).__name__}(..., padding="same").'
        )
        yield cause, partial(_same_padding, layer)
    if isinstance(layer, nn.LSTM | nn.LSTMCell):
        for shift, how in ((1.0, "lacks"), (-1.0, "has one too many of")):
            cause = f"The LSTM {how} TensorFlow's forget bias of 1. Load it with forget_bias=."
            yield cause, partial(_forget_bias, layer, shift)
    if isinstance(layer, nn.Upsample):
        for mode in ("bilinear", "nearest"):
            cause = f'TensorFlow 1 samples at other points. Use torchport.nn.Resize(mode="{mode}").'
            yield cause, partial(layer.register_forward_hook, partial(_resized, mode))
    if isinstance(layer, nn.Linear):
        maps = [a.shape for a in earlier if len(a.shape) > 2]
        maps = [shape for shape in maps if math.prod(shape[1:]) == layer.in_features]
        cause = (
            "This layer reads a flatten in another order than its weights expect. Load the "
            "checkpoint with example_inputs, into the module as it is now."
        )
        for channels in dict.fromkeys(shape[axis] for shape in maps for axis in (1, -1)):
            for sizes in ((channels, -1), (-1, channels)):
                yield cause, partial(layer.register_forward_pre_hook, partial(_reordered, sizes))


@contextmanager
def _setting(layer: nn.Module, name: str, value: object) -> Iterator[None]:
    with preserve_state(layer, weights=False):
        setattr(layer, name, value)
        yield


@contextmanager
def _same_padding(layer: Any) -> Iterator[None]:
    def pad(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        size = args[0].shape[2:]
        window, dilation, stride = (
            [value] * len(size) if isinstance(value, int) else value
            for value in (layer.kernel_size, layer.dilation, layer.stride)
        )
        margins = list(same_margins(size, window_spans(window, dilation), stride))
        filler = 0.0 if isinstance(layer, ConvBase) else -math.inf
        return functional.pad(args[0], [n for pair in margins[::-1] for n in pair], value=filler)

    with _setting(layer, "padding", 0), layer.register_forward_pre_hook(pad):
        yield


@contextmanager
def _forget_bias(layer: nn.Module, shift: float) -> Iterator[None]:
    with preserve_state(layer):
        for name, bias in layer.named_parameters():
            if name.startswith("bias_ih"):
                bias.data.chunk(4)[1].add_(shift)
        yield


def _resized(mode: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    image = args[0] if output.ndim == 4 else args[0].unsqueeze(2)
    resized: Tensor = Resize((1, *output.shape[2:])[-2:], mode=mode)(image)
    return resized.reshape(output.shape)


def _reordered(sizes: tuple[int, int], _: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
    return torch.unflatten(args[0], -1, sizes).mT.flatten(-2)
