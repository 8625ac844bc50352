"""Recurrent layers, as `nn.RNN` and `nn.Bidirectional`, whose cells have Keras's own parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchport.nn.padding import window_spans
from torchport.translation.code import Code, code
from torchport.translation.code import call as written
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor, sizes_of
from torchport.translation.keras.config import flatten
from torchport.translation.keras.layers.activations import activation_name
from torchport.translation.keras.layers.convolutions import (
    axis_setting,
    kernel_source,
    window_counts,
)
from torchport.translation.keras.layers.reshaping import sliced
from torchport.translation.keras.table import translates, with_bias
from torchport.translation.layers import Source
from torchport.translation.lifting.context import expression
from torchport.translation.lifting.convolutions import per_axis
from torchport.translation.lowering.arguments import only_set
from torchport.translation.lowering.table import Unsupported
from torchport_compat.mapping.transforms import TRANSPOSE, permute

_CELLS = {"SimpleRNNCell": "nn.RNNCell", "LSTMCell": "nn.LSTMCell", "GRUCell": "nn.GRUCell"}
_CUDNN_CELLS = {"CuDNNLSTMCell": "nn.LSTMCell", "CuDNNGRUCell": "nn.GRUCell"}
_CONVOLUTIONAL = [f"ConvLSTM{axes}D" for axes in (1, 2, 3)]
_LAYERS = ["SimpleRNN", "LSTM", "GRU", "CuDNNLSTM", "CuDNNGRU", "RNN", *_CONVOLUTIONAL]
_ACTIVATIONS = {
    **{name: name for name in ("tanh", "sigmoid", "relu", "linear", "hard_sigmoid")},
    **{name: code(f"F.{name}") for name in ("elu", "gelu", "silu", "softplus", "softsign", "mish")},
    "relu6": code("F.relu6"),
    "selu": code("ops.selu"),
    "swish": code("F.silu"),
}
_LAST_STEP = (slice(None), -1)
_FLAGS = ("return_sequences", "return_state", "go_backwards", "stateful")


class _Module(NamedTuple):
    """A cell or a layer, with the shapes of its output and its states, less the batch."""

    constructor: Any
    weights: dict[str, Source]
    output: tuple[int | None, ...]
    states: list[tuple[int | None, ...]]


@translates(
    *_CELLS,
    *(f"{kind}Cell" for kind in _CONVOLUTIONAL),
    weights=with_bias("kernel", "recurrent_kernel"),
)
@translates(*_CUDNN_CELLS, weights=lambda _: ["kernel", "recurrent_kernel", "bias"])
@translates("StackedRNNCells")
def lone_cell(call: Call, *_: Any, **__: Any) -> None:
    raise Unsupported("a cell is translated only inside an RNN")


@translates(*_LAYERS)
def recurrent(call: Call, inputs: Any, initial_state: Any = None) -> list[Tensor]:
    x, *states = flatten([inputs, initial_state or []])
    y, mask = _sequences(call, call, x), _mask(call, x, states)
    module = _layer(call, y)
    steps = call.shape(y)[1:2] if call.settings["return_sequences"] else ()
    shapes = [(*steps, *module.output), *module.states * call.settings.get("return_state", False)]
    output, *final = _run(call, call, module, y, states, mask, shapes)
    if mask and states and call.version.is_standalone:  # until a step counts, it gives the state
        order = mask if not call.settings["go_backwards"] else call.op("ReverseV2", mask, [1])
        begun = call.expression(code("{}.cumsum(dim=1) > 0", order), order)
        first = call.op("ExpandDims", states[0].value, 1) if steps else states[0].value
        output = call.masked(output, begun if steps else sliced(call, begun, _LAST_STEP), first)
    if mask and call.settings.get("zero_output_for_mask"):
        order = mask if not call.settings["go_backwards"] else call.op("ReverseV2", mask, [1])
        output = call.masked(output, order if steps else sliced(call, order, _LAST_STEP))
    return [Tensor(output, _output_mask(call, x) if steps else None), *map(Tensor, final)]


@translates("Bidirectional")
def bidirectional(call: Call, inputs: Any, initial_state: Any = None) -> list[Tensor]:
    x, *states = flatten([inputs, initial_state or []])
    parts = [call.part(layer) for layer in call.layer.parts.values()]
    if any(part.layer.kind not in _LAYERS for part in parts):
        raise Unsupported(f"it wraps a {parts[0].layer.kind}")
    y, mask = _sequences(call, parts[0], x), _mask(call, x, states)
    forward, backward = (_layer(part, y) for part in parts)
    mode, settings = call.settings["merge_mode"], parts[0].settings
    options: dict[str, Any] = {} if mode == "concat" else {"merge_mode": mode}
    if _layer(parts[1], y, is_mirrored=True).constructor != forward.constructor:
        options["backward_layer"] = backward.constructor
    weights = {
        f"{side}_layer.{key}": source
        for side, part in (("forward", forward), ("backward", backward))
        for key, source in part.weights.items()
    }
    steps = call.shape(y)[1:2] if settings["return_sequences"] else ()
    shapes = [(*steps, *forward.output), (*steps, *backward.output)]
    # With the channels first, the module would join convolutional outputs along their width.
    joins_here = mode == "concat" and _is_moved(parts[0])
    if joins_here:
        mode, options["merge_mode"] = None, None
    if mode == "concat":
        shapes[0] = (*shapes[0][:-1], (forward.output[-1] or 0) + (backward.output[-1] or 0))
    constructor = written("nn.Bidirectional", forward.constructor, **options)
    count = 1 if mode else 2
    shapes = shapes[:count] + (forward.states + backward.states) * settings.get(
        "return_state", False
    )
    results = _run(call, parts[0], _Module(constructor, weights, (), []), y, states, mask, shapes)
    outputs = [call.op("ConcatV2", *results[:2], -1)] if joins_here else results[:count]
    if mask and steps and not call.version.is_standalone:
        outputs = [call.masked(output, mask) for output in outputs]
    passed = _output_mask(call, x) if steps else None
    return [*(Tensor(y, passed) for y in outputs), *map(Tensor, results[count:])]


def _mask(call: Call, x: Tensor, states: Sequence[Tensor]) -> Value | None:
    # Keras 3 finds a layer's mask by itself only if the layer is given just one tensor.
    if x.mask is None or (states and call.version.since(3) and not call.is_given_mask):
        return None
    if call.rank(x.mask) != 2:
        raise Unsupported("its mask is not [batch, time]")
    return call.cast(x.mask, "bool")


def _output_mask(call: Call, x: Tensor) -> Value | None:
    """The mask of a sequence of outputs. From Keras 3.16, recurrent layers drop it."""
    return None if call.version.since(3, 16) else x.mask


def _sequences(call: Call, inner: Call, x: Tensor) -> Value:
    """The input as the cell takes it, which for a convolutional one is with its channels first."""
    kind, y = inner.layer.kind, call.floats(x.value)
    call.rank(y, 3 + int(kind[-2]) if kind in _CONVOLUTIONAL else 3)
    return _moved(call, y, -1, 2) if _is_moved(inner) else y


def _is_moved(inner: Call) -> bool:
    return inner.layer.kind in _CONVOLUTIONAL and not inner.is_channels_first


def _moved(call: Call, x: Value, source: int, target: int) -> Value:
    order = list(range(call.rank(x)))
    order.insert(target % len(order), order.pop(source))
    return call.op("Transpose", x, order)


def _run(
    call: Call,
    inner: Call,
    module: _Module,
    x: Value,
    states: Sequence[Tensor],
    mask: Value | None,
    shapes: Sequence[tuple[int | None, ...]],
) -> list[Value]:
    initial = [call.floats(state.value) for state in states]
    initial = [_moved(call, state, -1, 1) for state in initial] if _is_moved(inner) else initial
    given = [call.module(module.constructor, module.weights), x, *[initial] * bool(initial)]
    text = "{}({}" + ", {}" * bool(initial) + ", mask={}" * bool(mask) + ")"
    types = [("float32", (call.shape(x)[0], *shape)) for shape in shapes]
    results = expression(code(text, *given, *filter(None, [mask])), types, f"{call.scope}/Code")
    if not _is_moved(inner):
        return list(results)
    return [_moved(call, y, 2 - call.rank(x), -1) for y in results]


def _layer(call: Call, x: Value, *, is_mirrored: bool = False) -> _Module:
    settings, inner = call.settings, call.part(call.layer.parts["cell"])
    settings.ignore("unroll", "input_dim", "input_length", "zero_output_for_mask", "use_cudnn")
    cell = _cell(inner, x)
    flags = {flag: bool(settings.get(flag)) for flag in _FLAGS}
    flags["go_backwards"] ^= is_mirrored
    constructor = written("nn.RNN", cell.constructor, **only_set(**flags), **_dropout(inner))
    weights = {f"cell.{key}": source for key, source in cell.weights.items()}
    return cell._replace(constructor=constructor, weights=weights)


def _dropout(call: Call) -> dict[str, Any]:
    cells = [layer.settings for layer in call.layer.parts.values()] or [call.settings]
    rates = {tuple(cell.get(key, 0) for key in ("dropout", "recurrent_dropout")) for cell in cells}
    if len(rates) > 1:
        raise Unsupported("its cells drop out at different rates")
    options = only_set(**dict(zip(("dropout", "recurrent_dropout"), rates.pop(), strict=True)))
    style = max(
        cell.get("implementation", 1 if "recurrent_dropout" in options else 2) for cell in cells
    )
    if not options or call.training is False:
        return {}
    if call.training:
        raise Unsupported("it drops out in evaluation too")
    return options | only_set(
        shared_dropout=style == 2 and call.layer.kind in ("LSTMCell", "GRUCell")
    )


def _cell(call: Call, x: Value) -> _Module:
    kind, settings = call.layer.kind, call.settings
    if kind == "StackedRNNCells":
        cells = [_cell(call.part(layer), x) for layer in call.layer.parts.values()]
        weights = {
            f"cells.{n}.{k}": w for n, cell in enumerate(cells) for k, w in cell.weights.items()
        }
        states = [state for cell in cells for state in cell.states]
        constructor = written("nn.StackedRNNCells", [cell.constructor for cell in cells])
        return _Module(constructor, weights, cells[-1].output, states)
    if kind in _CUDNN_CELLS:
        return _cudnn_cell(call)
    if kind not in _CELLS and kind.removesuffix("Cell") not in _CONVOLUTIONAL:
        raise Unsupported(f"its cell is a {kind.removeprefix('custom.')}")
    settings.ignore("units", "filters", "kernel_size", "data_format", "unit_forget_bias")
    options: dict[str, Any] = {} if "bias" in call.weights else {"bias": False}
    options |= _activation(call, "activation", "tanh")
    if kind != "SimpleRNNCell":
        options |= _activation(call, "recurrent_activation", "sigmoid")
    if kind not in _CELLS:
        return _convolutional_cell(call, x, options)
    options |= only_set(reset_after=kind == "GRUCell" and settings.get("reset_after"))
    given, units = (sizes_of(call.weights[key])[0] for key in ("kernel", "recurrent_kernel"))
    return _Module(
        written(_CELLS[kind], given, units, **options),
        {key: Source(weight) for key, weight in call.weights.items()},
        (units,),
        [(units,)] * (2 if kind == "LSTMCell" else 1),
    )


def _cudnn_cell(call: Call) -> _Module:
    """cuDNN has two biases, and takes the memory of each gate's kernel as `[units, in]`."""
    call.settings.ignore("units", "unit_forget_bias")
    given, units = (sizes_of(call.weights[key])[0] for key in ("kernel", "recurrent_kernel"))
    is_lstm = call.layer.kind == "CuDNNLSTMCell"
    gates = 4 if is_lstm else 3
    weights = {"bias": Source(call.weights["bias"], ({"reshape": [2, gates * units]},))}
    for key, rows in (("kernel", given), ("recurrent_kernel", units)):
        steps = (
            {"reshape": [rows, gates, units]},
            *permute([1, 0, 2]),
            {"reshape": [gates * units, rows]},
            TRANSPOSE,
        )
        weights[key] = Source(call.weights[key], steps)
    options = {"recurrent_bias" if is_lstm else "reset_after": True}
    constructor = written(_CUDNN_CELLS[call.layer.kind], given, units, **options)
    return _Module(constructor, weights, (units,), [(units,)] * (2 if is_lstm else 1))


def _convolutional_cell(call: Call, x: Value, options: dict[str, Any]) -> _Module:
    *window, given, gates = sizes_of(call.weights["kernel"])
    stride, dilation = (axis_setting(call, k, len(window)) for k in ("strides", "dilation_rate"))
    spans = window_spans(window, dilation)
    padding = call.settings["padding"].lower()
    sizes = tuple(window_counts(call.shape(x)[3:], spans, stride, padding))
    if None in sizes:
        raise Unsupported("the size of its images is not fixed")
    if call.settings.get("dropout") or call.settings.get("recurrent_dropout"):
        raise Unsupported("it drops out")
    geometry = {"stride": per_axis(stride), "padding": padding, "dilation": per_axis(dilation)}
    options |= {key: value for key, value in geometry.items() if value not in (1, "valid")}
    weights = {
        "input_conv.weight": kernel_source(call.weights["kernel"]),
        "state_conv.weight": kernel_source(call.weights["recurrent_kernel"]),
    }
    if "bias" in call.weights:
        weights["input_conv.bias"] = Source(call.weights["bias"])
    constructor = written("nn.ConvLSTMCell", given, gates // 4, per_axis(window), sizes, **options)
    return _Module(constructor, weights, (gates // 4, *sizes), [(gates // 4, *sizes)] * 2)


def _activation(call: Call, key: str, default: str) -> dict[str, str | Code]:
    name = activation_name(call, key)
    if name == "hard_sigmoid" and call.version.since(3):
        return {key: code("F.hardsigmoid")}
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise Unsupported(f"its {key} is {name!r:.60}")
    return {} if name == default else {key: _ACTIVATIONS[name]}
