"""Cases of convolutions, pools, norms, losses, image ops and recurrent kernels."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import rnn, seq2seq  # noqa: F401 (rnn defines the block cells' gradients)

from _graphs.ops import built, case, f32, i32, noise

raw = tf.raw_ops
IMAGES, VOLUME, CHANNELS = noise(2, 5, 6, 2), noise(1, 3, 4, 5, 2), f32(0.5, -1.5)
KERNEL, CUBIC = noise(3, 2, 2, 3), noise(2, 3, 2, 2, 3)
FIRST = IMAGES.transpose(0, 3, 1, 2)
UNIT, STRIDES, STRIDES_3D = [1, 1, 1, 1], [1, 2, 3, 1], [1, 2, 1, 3, 1]

for padding in ("SAME", "VALID"):
    for strides in (UNIT, STRIDES):
        case("Conv2D", IMAGES, KERNEL, strides=strides, padding=padding)
        for op in ("MaxPool", "AvgPool"):
            case(op, IMAGES, ksize=[1, 2, 3, 1], strides=strides, padding=padding)
    window = {"strides": [1, 2, 2, 1], "padding": padding}
    dilated = {"strides": UNIT, "dilations": [1, 2, 3, 1], "padding": padding, "gradients": False}
    case("Conv2D", IMAGES, KERNEL, **dilated)
    case("DepthwiseConv2dNative", IMAGES, KERNEL, **window)
    case("Conv3D", VOLUME, CUBIC, strides=STRIDES_3D, padding=padding)
    for op in ("MaxPool3D", "AvgPool3D"):
        case(op, VOLUME, ksize=[1, 2, 3, 2, 1], strides=STRIDES_3D, padding=padding)
    case("MaxPoolV2", IMAGES, ksize=[1, 3, 3, 1], **window)
    for batch in (False, True):
        case(
            "MaxPoolWithArgmax", IMAGES, ksize=[1, 3, 2, 1], include_batch_in_index=batch, **window
        )
    case("Dilation2D", IMAGES, noise(2, 3, 2) * 1.01, rates=[1, 2, 1, 1], **window)
    case("ExtractImagePatches", IMAGES, ksizes=[1, 2, 3, 1], rates=[1, 2, 1, 1], **window)
    # Several sizes of input give the same size of output, and a stride may pass its window.
    for height, width in ((5, 6), (6, 7)):
        rows, columns = (3, -(-width // 3)) if padding == "SAME" else (2, 2)
        case(
            "Conv2DBackpropInput",
            KERNEL,
            noise(2, rows, columns, 3),
            input_sizes=[2, height, width, 2],
            strides=STRIDES,
            padding=padding,
        )
    sizes = (3, 3) if padding == "SAME" else (2, 3)
    case(
        "DepthwiseConv2dNativeBackpropInput",
        *(i32(2, 5, 6, 2), KERNEL, noise(2, *sizes, 6)),
        gradients=False,
        **window,
    )
    sizes = (2, 4, 2) if padding == "SAME" else (1, 2, 2)
    case(
        "Conv3DBackpropInputV2",
        *(i32(*VOLUME.shape), CUBIC, noise(1, *sizes, 3)),
        strides=STRIDES_3D,
        padding=padding,
    )
margins = [0, 0, 1, 2, 0, 3, 0, 0]
case("Conv2D", IMAGES, KERNEL, strides=STRIDES, padding="EXPLICIT", explicit_paddings=margins)
first = {"strides": [1, 1, 2, 2], "padding": "SAME", "data_format": "NCHW"}
case("Conv2D", FIRST, KERNEL, **first)
case("DepthwiseConv2dNative", FIRST, KERNEL, **first)
case("MaxPool", FIRST, ksize=[1, 1, 3, 2], **first)
case("AvgPool", FIRST, ksize=[1, 1, 3, 2], **first)
case("MaxPool", np.float32(IMAGES > 0), ksize=[1, 2, 2, 1], strides=UNIT, padding="SAME")
across = {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}
case("MaxPool", noise(1, 2, 2, 4), gradients=False, **across)
mirrored = {"paddings": [[0, 0], [1, 1], [2, 0], [0, 0]], "strides": UNIT, "padding": "VALID"}
# These kernels of TensorFlow are only right for the first image of a batch.
case("FusedPadConv2D", IMAGES[:1], KERNEL, mode="REFLECT", **mirrored)
case("FusedResizeAndPadConv2D", IMAGES[:1], KERNEL, size=[7, 4], mode="SYMMETRIC", **mirrored)

case("BiasAdd", IMAGES, CHANNELS)
case("BiasAdd", FIRST, CHANNELS, data_format="NCHW")
case("BiasAddV1", IMAGES, CHANNELS)
case("BiasAddGrad", IMAGES)
for op in ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"):
    norm = getattr(raw, op)

    def training(x, scale, offset, norm=norm):
        y, mean, variance = norm(x=x, scale=scale, offset=offset, mean=[], variance=[])[:3]
        return y, tf.stop_gradient(mean), tf.stop_gradient(variance)

    def inference(x, scale, offset, norm=norm, layout="NHWC"):
        settings = {"mean": [0.5, 0], "variance": [2, 0.01], "epsilon": 0.01, "is_training": False}
        return norm(x=x, scale=scale, offset=offset, data_format=layout, **settings)[0]

    built(op, training, IMAGES, CHANNELS, -CHANNELS)
    built(op, inference, IMAGES, CHANNELS, -CHANNELS)
built(op, lambda *xs: inference(*xs, layout="NCHW"), FIRST, CHANNELS, -CHANNELS)
built(op, training, IMAGES[:1, :1, :1], CHANNELS, -CHANNELS)
for radius in (1, 3):
    case("LRN", noise(1, 2, 3, 5), depth_radius=radius, bias=2.0, alpha=0.3, beta=0.75)

LOGITS = noise(3, 4) * 9
for labels in (f32([0, 1, 0, 0], [0.5, 0, 0.25, 0.25], [0, 0, 0, 1]), f32([0.25] * 4)):
    built(
        "SoftmaxCrossEntropyWithLogits",
        lambda x, y: raw.SoftmaxCrossEntropyWithLogits(features=x, labels=y)[0],
        *(LOGITS, np.broadcast_to(labels, (3, 4))),
    )
# TensorFlow's gradient takes each row of labels to sum to one, whether or not it does.
built(
    "SoftmaxCrossEntropyWithLogits",
    lambda x, y: tf.nn.softmax_cross_entropy_with_logits(labels=y, logits=x),
    *(LOGITS, f32([0, 0, 0, 0], [1, 1, 0, 0], [0, 0, -0.5, 0])),
)
case("SoftmaxCrossEntropyWithLogits", LOGITS, np.eye(3, 4, dtype=np.float32), gradients=False)
case("SparseSoftmaxCrossEntropyWithLogits", LOGITS, i32(3, 0, 1), gradients=False)
built(
    "SparseSoftmaxCrossEntropyWithLogits",
    lambda x, y: tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=x),
    *(LOGITS, np.int64([3, 0, 1])),
)
built(
    "Log1p",
    lambda x, y: tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=x),
    *(f32(-40, -1, 0, 2, 40), f32(1, 0, 1, 0.5, 0)),
)
built(
    "CTCLoss",
    lambda x, i, v, n: tf.nn.ctc_loss(tf.SparseTensor(i, v, [2, 3]), x, n),
    *(noise(6, 2, 4), np.int64([[0, 0], [0, 1], [0, 2], [1, 0]]), i32(1, 1, 0, 2), i32(6, 3)),
)
RAMP = np.arange(-24, 24, dtype=np.float32).reshape(-1, 2) / 16
for narrow in (False, True):
    case("FakeQuantWithMinMaxArgs", RAMP, min=-0.9, max=1.1, num_bits=3, narrow_range=narrow)
    case("FakeQuantWithMinMaxVars", RAMP, np.float32(-1), np.float32(1), narrow_range=narrow)
case("FakeQuantWithMinMaxArgs", RAMP, min=0.25, max=1.125, num_bits=3)
case("FakeQuantWithMinMaxVarsPerChannel", RAMP, f32(-1, -0.3), f32(0.75, 1), num_bits=4)

for mode in ("MIN_COMBINED", "MIN_FIRST"):
    for dtype, levels in ((tf.quint8, [0, 1, 100, 255]), (tf.qint8, [-128, 0, 5, 127])):
        for low, high in ((-0.3, 1.1), (0.25, 0.25)):

            def restored(x, levels=levels, dtype=dtype, limits=(low, high, mode)):
                return x * tf.dequantize(
                    tf.constant(np.array(levels).astype(dtype.as_numpy_dtype), dtype), *limits
                )

            built("Dequantize", restored, noise(4))

SMALL = noise(1, 4, 5, 2)
for size in ([7, 9], [3, 2], [1, 10]):
    for grid in ({}, {"align_corners": True}, {"half_pixel_centers": True}):
        for op in ("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic"):
            case(op, SMALL, size=size, **grid)
    case("ResizeArea", SMALL, size=size)
case("ResizeArea", SMALL, size=[3, 7], align_corners=True)
for op in ("ResizeBilinear", "ResizeNearestNeighbor"):
    case(op, np.uint8(SMALL * 50 + 128), i32(6, 3))
    built(op, lambda x, op=op: getattr(raw, op)(images=x, size=tf.shape(x)[1:3] * 2), SMALL)
for channels in (4, 8):
    case("DepthToSpace", noise(2, 2, 3, channels), block_size=2)
case("DepthToSpace", noise(1, 8, 2, 3), block_size=2, data_format="NCHW")
case("SpaceToDepth", noise(2, 4, 6, 2), block_size=2)
case("SpaceToDepth", noise(1, 2, 4, 6), block_size=2, data_format="NCHW")
case("SpaceToBatchND", IMAGES, block_shape=[2, 3], paddings=[[1, 0], [1, 2]])
case("SpaceToBatchND", noise(2, 5, 2), i32(3), i32([0, 1]))
case("SpaceToBatch", IMAGES, paddings=[[1, 0], [1, 1]], block_size=2)
case("BatchToSpaceND", noise(12, 2, 2, 1), block_shape=[2, 3], crops=[[1, 0], [1, 2]])
case("BatchToSpaceND", noise(6, 2, 2), i32(3), i32([0, 1]))
case("BatchToSpace", noise(8, 2, 3, 1), crops=[[1, 0], [0, 0]], block_size=2)
BOXES = f32([0, 0, 1, 1], [0.1, 0.2, 0.7, 0.9], [0.9, 0.6, 0.2, -0.3], [0.3, 0.3, 1.4, 0.8])
for size in ([3, 4], [1, 1]):
    case("CropAndResize", IMAGES, BOXES, i32(0, 1, 1, 0), crop_size=size, extrapolation_value=-3.0)
case("CropAndResize", IMAGES, boxes=BOXES, box_ind=[0, 1, 1, 0], crop_size=[3, 4], method="nearest")
SCORES = f32(0.5, 0.9, 0.2, 0.7)
case("NonMaxSuppression", BOXES, SCORES, max_output_size=3, iou_threshold=0.3)
case("NonMaxSuppressionV2", BOXES, SCORES, max_output_size=2, iou_threshold=0.5)
case("NonMaxSuppressionV2", BOXES[:0], SCORES[:0], max_output_size=2, iou_threshold=0.5)
limits = {"max_output_size": 4, "iou_threshold": 0.5, "score_threshold": 0.5}
case("NonMaxSuppressionV3", BOXES, SCORES, **limits)
case("NonMaxSuppressionV4", BOXES, SCORES, pad_to_max_output_size=True, **limits)
COLOURS = np.concatenate(
    [noise(1, 3, 3, 3) / 4 + 0.5, np.float32([[[[0] * 3, [1] * 3, [1, 1, 0]]]])], 1
)
case("RGBToHSV", COLOURS[:, :3])
case("RGBToHSV", COLOURS, gradients=False)  # grey has no hue
case("HSVToRGB", COLOURS)
case("AdjustContrastv2", COLOURS, contrast_factor=1.5)
case("AdjustSaturation", COLOURS, scale=1.5)
case("AdjustHue", COLOURS, delta=-0.3)

STATE, PEEPHOLE = noise(2, 2), f32(0.5, -1)
WEIGHTS = (noise(5, 8) / 2, PEEPHOLE, -PEEPHOLE, PEEPHOLE / 2, noise(8))
for settings in (
    {"cell_clip": -1.0},
    {"use_peephole": True, "cell_clip": 0.5, "forget_bias": 0.25},
):

    def step(*xs, settings=settings):
        names = ("x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")
        outputs = raw.LSTMBlockCell(**dict(zip(names, xs)), **settings)
        return outputs.cs, outputs.h

    def steps(*xs, settings=settings):
        names = ("seq_len_max", "x", "cs_prev", "h_prev", "w", "wci", "wcf", "wco", "b")
        outputs = raw.BlockLSTM(**dict(zip(names, xs)), **settings)
        return outputs.cs, outputs.h

    built("LSTMBlockCell", step, noise(2, 3), STATE, -STATE, *WEIGHTS)
    built("BlockLSTM", steps, np.int64(3), noise(4, 2, 3), STATE, -STATE, *WEIGHTS)
built(
    "GRUBlockCell",
    lambda x, h, *w: raw.GRUBlockCell(x=x, h_prev=h, w_ru=w[0], w_c=w[1], b_ru=w[2], b_c=w[3]).h,
    *(noise(2, 3), STATE, noise(5, 4), noise(5, 2), noise(4), noise(2)),
)

# Over time: a repeat, a blank between equal labels, a tie, and a sequence of no steps.
STEPS = np.float32(np.eye(3)[i32([0, 2, 1], [0, 2, 1], [2, 1, 0], [0, 1, 0])]) + noise(4, 3, 1)
STEPS[3, 1] = 0
for merge in (True, False):
    case("CTCGreedyDecoder", STEPS, i32(4, 4, 0), merge_repeated=merge, gradients=False)
for width, paths in ((1, 1), (2, 2), (3, 1), (4, 3), (100, 2)):
    search = {"beam_width": width, "top_paths": paths, "merge_repeated": width == 3}
    wavering = np.float32(np.random.RandomState(width).randn(12, 20, 4))
    case("CTCBeamSearchDecoder", wavering, i32(*range(3, 13)).repeat(2), gradients=False, **search)
case("CTCBeamSearchDecoder", noise(2, 2, 3), i32(0, 2), beam_width=2, top_paths=1, gradients=False)
BEAMS = np.random.RandomState(0).randint(3, size=(2, 5, 3, 3)).astype(np.int32)
for end in (2, 7):
    built("GatherTree", lambda *xs, end=end: seq2seq.gather_tree(*xs, end), *BEAMS, i32(9, 3, 0))
for squared in (True, False):
    case("AudioSpectrogram", noise(40, 1), window_size=12, stride=5, magnitude_squared=squared)
case("AudioSpectrogram", noise(16, 1), window_size=16, stride=3)
case("Mfcc", noise(1, 3, 257) ** 2, sample_rate=16000)
mel = {"lower_frequency_limit": 300.0, "filterbank_channel_count": 8, "dct_coefficient_count": 5}
case("Mfcc", noise(2, 2, 65) ** 2 * f32([[0]], [[1]]), np.int32(11025), **mel)
