"""Convolutions, pools, norms, losses and cells that no lift has turned into layers."""

from collections.abc import Sequence
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import (
    as_tuple,
    brief,
    method,
    only_set,
    pairs,
    setting,
    to_long,
)
from torchport.translation.lowering.images import resize_channels_last
from torchport.translation.lowering.operands import number, sizes, static
from torchport.translation.lowering.table import Unsupported, lowers

Outputs = tuple[Code | None, ...]


@lowers("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def convolve(op: Op, x: Value | Code, kernel: Value) -> Code:
    return call("ops.conv", x, kernel, **_convolution(op))


@lowers("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def convolve_transposed(op: Op, shape: Value, kernel: Value, x: Value) -> Code:
    return call("ops.conv_transpose", x, kernel, as_tuple(sizes(shape)), **_convolution(op))


@lowers("FusedPadConv2D")
def pad_and_convolve(op: Op, x: Value | Code, paddings: Value, kernel: Value) -> Code:
    edge = only_set(repeat_edge=op.attrs["mode"] == "SYMMETRIC")
    return convolve(op, call("ops.mirror_pad", x, pairs(paddings), **edge), kernel)


@lowers("FusedResizeAndPadConv2D")
def resize_and_convolve(op: Op, x: Value, size: Value, paddings: Value, kernel: Value) -> Code:
    resized = resize_channels_last(x, size, align_corners=op.attrs["resize_align_corners"])
    return pad_and_convolve(op, resized, paddings, kernel)


@lowers("MaxPool", "MaxPoolV2", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(op: Op, x: Value, *fed: Value) -> Code:
    window, strides = map(static, fed) if fed else (op.attrs["ksize"], op.attrs["strides"])
    is_max = op.kind.startswith("Max")
    if is_max and not _is_first(op) and set(window[:-1]) == {1} and 1 < window[-1] == strides[-1]:
        return code("{}.unflatten(-1, (-1, {})).max(dim=-1).values", x, window[-1])
    function = "ops.max_pool" if is_max else "ops.avg_pool"
    return call(function, x, _spatial(op, window), _spatial(op, strides), **_layout(op))


@lowers("MaxPoolWithArgmax")
def pool_with_indices(op: Op, x: Value) -> Code:
    if op.outputs[1].dtype != "int64":
        raise Unsupported("its indices are not int64")
    window, stride = _spatial(op, op.attrs["ksize"]), _spatial(op, op.attrs["strides"])
    across = only_set(across_batch=op.attrs["include_batch_in_index"])
    return call("ops.max_pool_with_argmax", x, window, stride, **_layout(op), **across)


@lowers("ExtractImagePatches")
def extract_patches(op: Op, x: Value) -> Code:
    return call("ops.extract_patches", x, _spatial(op, op.attrs["ksizes"]), **_convolution(op))


@lowers("Dilation2D")
def dilate(op: Op, x: Value, kernel: Value) -> Code:
    return call("ops.dilate", x, kernel, **_convolution(op))


@lowers("BiasAdd", "BiasAddV1")
def add_bias(op: Op, x: Value, bias: Value) -> Code:
    if not _is_first(op):
        return code("{} + {}", x, bias)
    if x.rank is None:
        return code("({}.movedim(1, -1) + {}).movedim(-1, 1)", x, bias)
    return code("{} + {}[{}]", x, bias, (slice(None), *[None] * (x.rank - 2)))


@lowers("BiasAddGrad")
def sum_over_positions(op: Op, x: Value) -> Code:
    total = code("{}.movedim({}, 0).flatten(1).sum(dim=1)", x, 1 if _is_first(op) else -1)
    return total if x.is_float else code("{}.to({}.dtype)", total, x)


@lowers("FusedBatchNorm")
def batch_norm(op: Op, x: Value, scale: Value, offset: Value, *statistics: Value) -> Outputs:
    dim, eps = only_set(dim=int(_is_first(op))), setting(op, "epsilon")
    internal = (None,) * (len(op.outputs) - 3)
    if not op.attrs["is_training"]:
        y = call("ops.batch_norm", x, scale, offset, *statistics, eps=eps, **dim)
        return y, *(code("{}", statistic) for statistic in statistics), *internal
    moments = [code("{}[{}]", call("ops.batch_moments", x, **dim), index) for index in (0, 1)]
    if op.attrs.get("exponential_avg_factor", 1) != 1:
        share = setting(op, "exponential_avg_factor")
        moments = [method(old, "lerp", moments[i], share) for i, old in enumerate(statistics)]
    return call("ops.batch_norm", x, scale, offset, eps=eps, **dim), *moments, *internal


@lowers("BatchNormWithGlobalNormalization")
def oldest_batch_norm(
    op: Op, x: Value, mean: Value, variance: Value, offset: Value, scale: Value
) -> Code:
    y = code("({} - {}) * torch.rsqrt({} + {})", x, mean, variance, setting(op, "variance_epsilon"))
    y = code("{} * {}", y, scale) if op.attrs["scale_after_normalization"] else y
    return code("{} + {}", y, offset)


@lowers("LRN")
def local_response_norm(op: Op, x: Value) -> Code:
    settings = {name: setting(op, name) for name in ("bias", "alpha", "beta")}
    return call("ops.local_response_norm", x, op.attrs["depth_radius"], **settings)


@lowers("SoftmaxCrossEntropyWithLogits")
def cross_entropy(op: Op, logits: Value, labels: Value) -> Outputs:
    gradient = code("F.softmax({}, dim=-1) - {}", logits, labels)
    return call("ops.softmax_cross_entropy", logits, labels), gradient


@lowers("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(op: Op, logits: Value, labels: Value) -> Outputs:
    gradient = code(
        "F.softmax({0}, dim=-1) - F.one_hot({1}, {0}.shape[1])", logits, to_long(labels)
    )
    return call("F.cross_entropy", logits, to_long(labels), reduction="none"), gradient


@lowers("CTCLoss")
def ctc_loss(op: Op, logits: Value, indices: Value, labels: Value, lengths: Value) -> Outputs:
    unusual = ("preprocess_collapse_repeated", "ignore_longer_outputs_than_inputs")
    if any(op.attrs[name] for name in unusual) or not op.attrs["ctc_merge_repeated"]:
        raise Unsupported("only the default treatment of repeated and overlong labels is known")
    return call("ops.ctc_loss", logits, indices, labels, lengths), None


@lowers("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quantize(op: Op, x: Value, *bounds: Value) -> Code:
    low, high = bounds or (setting(op, "min"), setting(op, "max"))
    narrow = only_set(narrow=op.attrs["narrow_range"])
    return call("ops.fake_quantize", x, low, high, bits=op.attrs["num_bits"], **narrow)


@lowers("LSTMBlockCell", "BlockLSTM")
def lstm(op: Op, *inputs: Value) -> Outputs:
    *count, x, memory, hidden, kernel = inputs[:-4]
    options = {"forget_bias": setting(op, "forget_bias")} | only_set(
        peepholes=op.attrs["use_peephole"] and inputs[-4:-1],
        cell_clip=max(setting(op, "cell_clip"), 0),
    )
    function = "ops.lstm_steps" if count else "ops.lstm_step"
    states = call(function, x, *map(number, count), memory, hidden, kernel, inputs[-1], **options)
    return None, code("{}[0]", states), None, None, None, None, code("{}[1]", states)


@lowers("GRUBlockCell")
def gru(op: Op, *inputs: Value) -> Outputs:
    return None, None, None, call("ops.gru_step", *inputs)


def _is_first(op: Op) -> bool:
    layout = op.attrs.get("data_format", "NHWC")
    if layout not in ("NHWC", "NDHWC", "NCHW", "NCDHW"):
        raise Unsupported(f"its data format is {layout!r}")
    return bool(layout.startswith("NC"))


def _spatial(op: Op, values: Sequence[int]) -> Any:
    """A setting that is given for every axis, without the batch and the channels."""
    batch, *space = values
    if batch != 1 or space.pop(0 if _is_first(op) else -1) != 1:
        raise Unsupported("its window moves over the batch or the channels")
    return brief(space)


def _layout(op: Op) -> dict[str, Any]:
    padding = op.attrs["padding"].lower()
    if padding == "explicit":
        if "Pool" in op.kind:
            raise Unsupported("its padding is explicit")
        amounts = op.attrs["explicit_paddings"]
        amounts = amounts[4:] if _is_first(op) else amounts[2:-2]
        padding = list(zip(amounts[::2], amounts[1::2], strict=True))
    return only_set(padding=padding != "valid" and padding, channels_first=_is_first(op))


def _convolution(op: Op) -> dict[str, Any]:
    stride = _spatial(op, op.attrs["strides"])
    dilation = _spatial(op, op.attrs.get("dilations") or op.attrs.get("rates") or (1, 1, 1))
    steps = only_set(stride=stride != 1 and stride, dilation=dilation != 1 and dilation)
    return steps | _layout(op) | only_set(depthwise=op.kind.startswith("Depthwise"))
