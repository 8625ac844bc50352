"""How a convolution or a pool slid over its input, read from the arguments of torch's operation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

Padding = tuple[tuple[int, int], ...]  # before and after, for each spatial axis


class Window(NamedTuple):
    """One number or pair for each spatial axis. A `pad` just before counts as padding."""

    size: tuple[int, ...]
    output: tuple[int, ...]
    spans: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    averages_padding: bool = False


def padding_of(pad: Sequence[int]) -> Padding:
    """The pairs in the flat list that `torch.nn.functional.pad` takes, first axis first."""
    return tuple(zip(pad[::2], pad[1::2], strict=True))[::-1]


def convolution_window(args: Sequence[Any], output: Tensor, earlier: Padding) -> Window:
    source, weight, _, stride, padding, dilation = args[:6]
    return _window(source, output, weight.shape[2:], stride, padding, dilation, earlier)


def pool_window(name: str, args: Sequence[Any], output: Tensor, earlier: Padding) -> Window:
    given: list[Any] = [*args, None, None, None, None]  # torch leaves out defaults
    source, size, stride, padding, *options = given
    is_average = name.startswith("avg")
    dilation = [1] if is_average else options[0] or [1]
    window = _window(source, output, size, stride or size, padding or [0], dilation, earlier)
    counts_padding = is_average and any(padding or ()) and options[1] is not False
    return window._replace(averages_padding=counts_padding)


def _window(
    source: Tensor,
    output: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    earlier: Padding,
) -> Window:
    rank = source.ndim - 2
    size, stride, padding, dilation = (
        (tuple(numbers) * rank)[:rank] for numbers in (size, stride, padding, dilation)
    )
    earlier = (((0, 0),) * rank + earlier)[-rank:]
    return Window(
        tuple(length - sum(pair) for length, pair in zip(source.shape[2:], earlier, strict=True)),
        tuple(output.shape[2:]),
        tuple(gap * (taps - 1) + 1 for taps, gap in zip(size, dilation, strict=True)),
        tuple(stride),
        tuple((a + own, b + own) for (a, b), own in zip(earlier, padding, strict=True)),
    )
