"""Convolutions on one to three axes: plain, depthwise, separable, transposed, and unshared."""

from collections.abc import Sequence
from typing import Any

from torchport.nn.padding import window_spans
from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor, sizes_of
from torchport.translation.keras.layers.activations import activate
from torchport.translation.keras.layers.core import einsum
from torchport.translation.keras.table import translates, with_bias
from torchport.translation.layers import Source
from torchport.translation.lifting.convolutions import per_axis
from torchport.translation.lowering.arguments import without_defaults
from torchport.translation.lowering.operands import number
from torchport.translation.lowering.table import Unsupported
from torchport_compat.mapping.transforms import permute, reshape

_SHOWN_BY_WEIGHTS = ("filters", "kernel_size", "depth_multiplier", "rank")


def _kinds(pattern: str, most: int = 3) -> list[str]:
    return [pattern.format(axes) for axes in range(1, most + 1)]


def axis_setting(call: Call, key: str, axes: int, default: Any = 1) -> tuple[int, ...]:
    """A setting with one number for each axis of space."""
    found = call.settings.get(key, default)
    return (found,) * axes if isinstance(found, int) else tuple(map(int, found))


def window_counts(
    sizes: Sequence[int | None], spans: Sequence[int], stride: Sequence[int], padding: str
) -> list[int | None]:
    """How many windows fit along each axis."""
    return [
        size and -(-(size - (span - 1) * (padding == "valid")) // step)
        for size, span, step in zip(sizes, spans, stride, strict=True)
    ]


def kernel_source(kernel: Value, shape: Sequence[int] | None = None) -> Source:
    """A kernel of `[*window, in, out]`, maybe taken in another shape first, in torch's layout."""
    sizes = sizes_of(kernel)
    axes = len(sizes) - 2
    return Source(
        kernel, reshape(sizes, tuple(shape or sizes)) + permute([axes + 1, axes, *range(axes)])
    )


@translates(*_kinds("Conv{}D"), *_kinds("DepthwiseConv{}D", 2), weights=with_bias("kernel"))
def convolution(call: Call, x: Tensor) -> Tensor:
    kernel, groups = call.weights["kernel"], call.settings.get("groups", 1)
    if call.layer.kind.startswith("Depthwise"):
        groups = None
    y = call.on_channels(
        call.floats(x.value), kernel.rank or 0, lambda x: _convolve(call, x, kernel, groups)
    )
    return activate(call, y)


@translates(
    *_kinds("SeparableConv{}D", 2), weights=with_bias("depthwise_kernel", "pointwise_kernel")
)
def separable(call: Call, x: Tensor) -> Tensor:
    first, second = call.weights["depthwise_kernel"], call.weights["pointwise_kernel"]
    call.settings.ignore("groups")

    def run(x: Value) -> Value:
        return _convolve(call, _convolve(call, x, first, None, "depthwise"), second, 1, "pointwise")

    return activate(call, call.on_channels(call.floats(x.value), first.rank or 0, run))


def _convolve(call: Call, x: Value, kernel: Value, groups: int | None, part: str = "") -> Value:
    """With no `groups`, each channel is one. `part` is one half of a separable layer."""
    call.settings.ignore(*_SHOWN_BY_WEIGHTS)
    *window, given, made = sizes_of(kernel)
    if groups is None:
        groups, given, made = given, 1, given * made
    stride, dilation = (axis_setting(call, k, len(window)) for k in ("strides", "dilation_rate"))
    padding = call.settings["padding"].lower()
    if part == "pointwise":
        stride = dilation = (1,) * len(window)
    spans = window_spans(window, dilation)
    if set(window) == {1}:
        padding = "valid"
    elif padding == "causal":
        x, padding = call.op("Pad", x, [[0, 0], [0, 0], [spans[0] - 1, 0]]), "valid"
    weights = {"weight": kernel_source(kernel, (*window, given, made))}
    if "bias" in call.weights and part != "depthwise":
        weights["bias"] = Source(call.weights["bias"])
    settings = {
        "stride": (per_axis(stride), 1),
        "padding": (_known(padding), "valid"),
        "dilation": (per_axis(dilation), 1),
        "groups": (groups, 1),
        "bias": ("bias" in weights, True),
    }
    options = without_defaults(settings)
    constructor = written(
        f"nn.Conv{len(window)}d", given * groups, made, per_axis(window), **options
    )
    batch, _, *sizes = call.shape(x)
    shape = (batch, made, *window_counts(sizes, spans, stride, padding))
    return call.apply(call.module(constructor, weights, part), x, shape)


@translates(*_kinds("Conv{}DTranspose"), weights=with_bias("kernel"))
def transposed(call: Call, x: Tensor) -> Tensor:
    call.settings.ignore(*_SHOWN_BY_WEIGHTS, "groups")
    kernel, bias = call.weights["kernel"], call.weights.get("bias")
    *window, made, given = sizes_of(kernel)
    stride, dilation = (axis_setting(call, k, len(window)) for k in ("strides", "dilation_rate"))
    padding = _known(call.settings["padding"].lower())
    settings = {
        "stride": (per_axis(stride), 1),
        "padding": (padding, None),
        "dilation": (per_axis(dilation), 1),
        "bias": (bias is not None, True),
    }
    options = without_defaults(settings)
    module = call.module(
        written(f"nn.ConvTranspose{len(window)}d", given, made, per_axis(window), **options),
        {"weight": kernel_source(kernel), **({"bias": bias} if bias else {})},
    )
    spans = window_spans(window, dilation)
    # Each output has `size * stride + extra` positions.
    usual = [max(a - b, 0) * (padding == "valid") for a, b in zip(spans, stride, strict=True)]
    extras = usual
    if call.settings.get("output_padding") is not None:
        asked = zip(axis_setting(call, "output_padding", len(window)), spans, stride, strict=True)
        extras = [x + (span if padding == "valid" else span % 2) - step for x, span, step in asked]

    def run(x: Value) -> Value:
        batch, _, *sizes = call.shape(x)
        axes = list(zip(sizes, stride, extras, strict=True))
        shape = (batch, made, *(size and size * step + extra for size, step, extra in axes))
        if extras == usual:
            return call.apply(module, x, shape)
        wanted = tuple(
            number(call.op("Add", call.op("Mul", call.size(x, axis), step), extra))
            for axis, (_, step, extra) in enumerate(axes, 2)
        )
        return call.expression(code("{}({}, output_size={})", module, x, wanted), x, shape)

    return activate(call, call.on_channels(call.floats(x.value), len(window) + 2, run))


@translates(*_kinds("LocallyConnected{}D", 2), weights=with_bias("kernel"))
def locally_connected(call: Call, x: Tensor) -> Tensor:
    """Its kernel is `[positions, window * in, out]`."""
    if call.settings.get("implementation", 1) != 1 or call.is_channels_first:
        raise Unsupported("only implementation=1 with the channels last is translated")
    call.settings.ignore("filters", "padding")  # which can only be "valid"
    axes, y = int(call.layer.kind[-2]), call.floats(x.value)
    window, stride = (axis_setting(call, key, axes) for key in ("kernel_size", "strides"))
    batch, *sizes, _ = call.shape(y, axes + 2)
    counts = window_counts(sizes, window, stride, "valid")
    positions, width, made = sizes_of(call.weights["kernel"])
    for axis, (size, step) in enumerate(zip(window, stride, strict=True), 1):
        y = call.expression(code("{}.unfold({}, {}, {})", y, axis, size, step), y, None)
    text = "{}.movedim({}, -1).reshape(-1, {}, {})"
    y = call.expression(code(text, y, axes + 1, positions, width), y, (batch, positions, width))
    y = call.op(
        "Reshape", einsum(call, "bpi,pio->bpo", [y, call.weights["kernel"]]), [-1, *counts, made]
    )
    return activate(call, call.op("Add", y, call.weights["bias"]) if "bias" in call.weights else y)


def _known(padding: str) -> str:
    if padding not in ("valid", "same"):
        raise Unsupported(f"its padding is {padding!r:.40}")
    return padding
