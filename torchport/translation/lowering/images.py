"""Ops that resample images, move their pixels between axes, or work on boxes and colours."""

from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import as_tuple, only_set, pairs, setting
from torchport.translation.lowering.helpers.structural import with_count
from torchport.translation.lowering.operands import number, operand, sizes
from torchport.translation.lowering.table import Unsupported, lowers, template

template("RGBToHSV", "ops.rgb_to_hsv({0})")
template("HSVToRGB", "ops.hsv_to_rgb({0}.detach())")  # it has no gradient in TensorFlow
template("AdjustHue", "ops.adjust_colours({0}, hue={1})")
template("AdjustSaturation", "ops.adjust_colours({0}, saturation={1})")


def resize_channels_last(x: Value, size: Value, **options: Any) -> Code:
    source = code("{}.permute(0, 3, 1, 2)", x)
    resized = call("nn.resize", source, as_tuple(sizes(size)), **only_set(**options))
    return code("{}.permute(0, 2, 3, 1)", resized)


@lowers("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea")
def resize(op: Op, x: Value, size: Value) -> Code:
    grid = only_set(**{key: op.attrs.get(key) for key in ("align_corners", "half_pixel_centers")})
    if op.kind == "ResizeNearestNeighbor":
        return resize_channels_last(x, size, mode="nearest", **grid)
    if op.kind == "ResizeBilinear":
        resized = resize_channels_last(x, size, **grid)
        return code("{}.float()", resized) if x.dtype in ("float16", "float64") else resized
    function = "ops.resize_area" if op.kind == "ResizeArea" else "ops.resize_bicubic"
    return call(function, x, as_tuple(sizes(size)), **grid)


@lowers("DepthToSpace", "SpaceToDepth")
def move_depth(op: Op, x: Value) -> Code:
    layout = op.attrs.get("data_format", "NHWC")
    if layout not in ("NHWC", "NCHW"):
        raise Unsupported(f"its data format is {layout!r}")
    function = "ops.depth_to_space" if op.kind == "DepthToSpace" else "ops.space_to_depth"
    return call(function, x, op.attrs["block_size"], **only_set(channels_first=layout == "NCHW"))


@lowers("SpaceToBatch", "SpaceToBatchND", "BatchToSpace", "BatchToSpaceND")
def move_batch(op: Op, x: Value, *inputs: Value) -> Code:
    blocks = sizes(inputs[0]) if op.kind.endswith("ND") else [op.attrs["block_size"]] * 2
    function = "ops.space_to_batch" if op.kind.startswith("Space") else "ops.batch_to_space"
    return call(function, x, as_tuple(blocks), pairs(inputs[-1]))


@lowers("CropAndResize")
def crop_and_resize(op: Op, x: Value, boxes: Value, images: Value, size: Value) -> Code:
    mode = op.attrs["method"] == "nearest" and "nearest"
    options = only_set(mode=mode, fill=setting(op, "extrapolation_value"))
    return call("ops.crop_and_resize", x, boxes, images, as_tuple(sizes(size)), **options)


@lowers("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3", "NonMaxSuppressionV4")
def suppress(op: Op, boxes: Value, scores: Value, limit: Value, *thresholds: Value) -> Any:
    limits = [*map(number, thresholds)] or [setting(op, "iou_threshold")]
    chosen = call("ops.non_max_suppression", boxes, scores, number(limit), *limits)
    if len(op.outputs) == 1:
        return chosen
    size = [number(limit)] if op.attrs["pad_to_max_output_size"] else []
    return call(with_count, chosen, *size)


@lowers("AdjustContrastv2")
def adjust_contrast(op: Op, x: Value, factor: Value) -> Code:
    return code("{0}.mean(dim=(-3, -2), keepdim=True).lerp({0}, {1})", x, operand(factor))
