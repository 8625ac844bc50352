"""Pooling over windows, and over all of space."""

from torchport.translation.code import call as written
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.layers.convolutions import axis_setting, window_counts
from torchport.translation.keras.table import translates
from torchport.translation.lifting.convolutions import per_axis
from torchport.translation.lowering.arguments import only_set

_KINDS = [f"{kind}Pooling{axes}D" for kind in ("Max", "Average") for axes in (1, 2, 3)]


@translates(*_KINDS)
def pool(call: Call, x: Tensor) -> Value:
    axes, padding = int(call.layer.kind[-2]), call.settings["padding"].lower()
    window = axis_setting(call, "pool_size", axes)
    stride = axis_setting(call, "strides", axes, window)
    options = only_set(
        stride=stride != window and per_axis(stride), padding=padding == "same" and padding
    )
    title = f"nn.{'Max' if call.layer.kind.startswith('Max') else 'Avg'}Pool{axes}d"
    module = call.module(written(title, per_axis(window), **options))

    def run(x: Value) -> Value:
        batch, channels, *sizes = call.shape(x)
        return call.apply(
            module, x, (batch, channels, *window_counts(sizes, window, stride, padding))
        )

    return call.on_channels(call.floats(x.value), axes + 2, run)


@translates(*(f"Global{kind}" for kind in _KINDS))
def global_pool(call: Call, x: Tensor) -> Value:
    count, y = int(call.layer.kind[-2]), call.floats(x.value)
    call.rank(y, count + 2)
    first, keeps = 1 + call.is_channels_first, bool(call.settings.get("keepdims"))
    axes = list(range(first, first + count))
    if call.layer.kind != "GlobalAveragePooling1D" or not x.mask or not call.version.since(2, 2):
        return call.op("Max" if "Max" in call.layer.kind else "Mean", y, axes, keep_dims=keeps)
    counted = call.op("ExpandDims", call.floats(x.mask), 3 - first)
    total = call.op("Sum", call.op("Mul", y, counted), axes, keep_dims=keeps)
    return call.op("RealDiv", total, call.op("Sum", counted, axes, keep_dims=keeps))
