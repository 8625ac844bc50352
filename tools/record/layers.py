"""Record what TensorFlow 1.15's layers compute, and their gradients, for tests/nn."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from _recurrent import record_recurrent

FOLDER = Path(__file__).resolve().parents[2] / "tests/fixtures/layers"


class Recording:
    """Cases, each a few named arrays and a description from which a test builds our layer."""

    def __init__(self):
        self.random = np.random.RandomState(0)
        self.arrays, self.cases = {}, {}

    def normal(self, *shape, scale=1.0):
        return (scale * self.random.standard_normal(shape)).astype(np.float32)

    def add(self, name, description, **arrays):
        self.cases[name] = description
        self.arrays.update({f"{name}/{key}": value for key, value in arrays.items()})

    def differentiate(self, name, description, build, **given):
        """Record `build(**given)`, and the gradients of a random weighting of its result."""
        with tf.Graph().as_default(), tf.Session() as session:
            tensors = {key: tf.constant(value) for key, value in given.items()}
            output = build(**tensors)
            upstream = self.normal(*output.shape.as_list(), scale=0.25)  # keeps its sums near 1
            gradients = tf.gradients(output, list(tensors.values()), upstream)
            results = {f"d_{key}": gradient for key, gradient in zip(tensors, gradients)}
            results = session.run(dict(results, output=output))
        self.add(name, description, upstream=upstream, **given, **results)

    def save(self, name):
        FOLDER.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(FOLDER / name, cases=json.dumps(self.cases), **self.arrays)


def convolutions(recording):
    # sizes, window, stride, dilation
    for index, (sizes, window, stride, dilation) in enumerate([
        ([8], [3], [2], [1]), ([7], [4], [3], [1]), ([9], [2], [1], [3]), ([2], [5], [2], [1]),
        ([6, 7], [3, 3], [2, 2], [1, 1]), ([5, 5], [3, 3], [1, 1], [1, 1]),
        ([6, 5], [2, 4], [1, 1], [1, 1]), ([7, 8], [2, 1], [3, 2], [1, 1]),
        ([7, 6], [3, 2], [1, 1], [2, 3]), ([4, 5, 6], [3, 2, 3], [2, 1, 3], [1, 1, 1]),
    ]):  # fmt: skip
        for padding in ("SAME", "VALID") if index in (0, 4) else ("SAME",):
            options = {"stride": stride, "dilation": dilation, "padding": padding}
            recording.differentiate(
                f"conv-{index}-{padding}",
                {"layer": f"Conv{len(sizes)}d", "args": [2, 3, window], "options": options},
                lambda x, kernel, bias, o=options: (
                    tf.nn.convolution(x, kernel, o["padding"], o["stride"], o["dilation"]) + bias
                ),
                x=recording.normal(2, *sizes, 2),
                kernel=recording.normal(*window, 2, 3, scale=0.3),
                bias=recording.normal(3),
            )


def transposed_convolutions(recording):
    operations = {1: tf.nn.conv1d_transpose, 2: tf.nn.conv2d_transpose, 3: tf.nn.conv3d_transpose}
    # sizes, window, stride, padding, the output's size, whether that is the layer's own choice
    for index, (sizes, window, stride, padding, wanted, usual) in enumerate([
        ([4], [3], [2], "SAME", [8], True), ([3], [2], [3], "SAME", [9], True),
        ([3, 4], [3, 4], [2, 2], "SAME", [6, 8], True),
        ([3, 3], [2, 5], [1, 3], "SAME", [3, 9], True),
        ([3, 2], [3, 1], [2, 3], "VALID", [7, 6], True),
        ([3, 4], [3, 4], [2, 3], "SAME", [5, 11], False),
        ([3, 2], [3, 2], [2, 3], "VALID", [8, 5], False), ([3], [1], [3], "SAME", [8], False),
        ([2, 3, 2], [3, 2, 4], [2, 1, 3], "SAME", [4, 3, 6], True),
    ]):  # fmt: skip
        operation, shape = operations[len(sizes)], [2, *wanted, 3]
        recording.differentiate(
            f"transposed-{index}",
            {
                "layer": f"ConvTranspose{len(sizes)}d",
                "args": [2, 3, window, stride, padding],
                "call": {} if usual else {"output_size": wanted},
            },
            lambda x, kernel, bias, run=operation, rest=(shape, [1, *stride, 1], padding): (
                run(x, kernel, *rest) + bias
            ),
            x=recording.normal(2, *sizes, 2),
            kernel=recording.normal(*window, 3, 2, scale=0.3),
            bias=recording.normal(3),
        )


def pools(recording):
    for index, (sizes, window, stride) in enumerate([
        ([8], [3], [2]), ([5], [2], [1]), ([1], [2], [2]), ([6, 7], [3, 3], [2, 2]),
        ([5, 5], [3, 3], [1, 1]), ([5, 6], [2, 4], [1, 3]), ([7, 8], [2, 1], [3, 3]),
        ([5, 3], [2, 2], [2, 2]), ([4, 5, 2], [3, 2, 3], [2, 2, 1]),
    ]):  # fmt: skip
        for kind in ("Max", "Avg"):
            pool = tf.nn.max_pool_v2 if kind == "Max" else tf.nn.avg_pool_v2
            recording.differentiate(
                f"{kind.lower()}-pool-{index}",
                {"layer": f"{kind}Pool{len(sizes)}d", "args": [window, stride, "same"]},
                lambda x, pool=pool, rest=(window, stride, "SAME"): pool(x, *rest),
                x=recording.normal(2, *sizes, 2) - 3,  # below zero, so that zero padding would win
            )


def resizes(recording):
    operations = {"bilinear": tf.image.resize_bilinear, "nearest": tf.image.resize_nearest_neighbor}
    for mode, operation in operations.items():
        for grid in ("legacy", "align_corners", "half_pixel_centers"):
            for size in ([9, 4], [1, 21]):
                options = {} if grid == "legacy" else {grid: True}
                recording.differentiate(
                    f"resize-{mode}-{grid}-{size[0]}x{size[1]}",
                    {"layer": "Resize", "args": [size], "options": dict(options, mode=mode)},
                    lambda x, run=operation, size=size, options=options: run(x, size, **options),
                    x=recording.normal(1, 5, 7, 2),
                )


def dense_after_flatten(recording):
    recording.differentiate(
        "flatten",
        {},
        lambda x, kernel, bias: tf.matmul(tf.layers.flatten(x), kernel) + bias,
        x=recording.normal(2, 2, 3, 2),
        kernel=recording.normal(12, 12),
        bias=recording.normal(12),
    )


def regularizers(recording):
    for name, penalty in [
        ("l1", tf.keras.regularizers.l1(0.3)),
        ("l2", tf.keras.regularizers.l2(0.3)),
        ("l2-contrib", tf.contrib.layers.l2_regularizer(0.3)),
    ]:
        weights = recording.normal(3, 4) * (recording.normal(3, 4) > -0.5)
        recording.differentiate(name, {}, lambda x, penalty=penalty: penalty(x), x=weights)


def batch_norms(recording):
    for index, (shape, options) in enumerate([
        ([5, 3], {}), ([4, 2, 3], {"momentum": 0.8}), ([3, 2, 2, 3], {}),
        ([3, 2, 2, 3], {"fused": False, "center": False}), ([2, 2, 2, 2, 3], {"momentum": 0.5}),
        ([3, 2, 2, 3], {"scale": False, "momentum": 0.9, "epsilon": 1e-8}),
        ([1, 3], {}), ([1, 1, 1, 3], {}),
    ]):  # fmt: skip
        batches = recording.normal(3, *shape) * 2 + 1
        given = {"gamma": recording.normal(3), "beta": recording.normal(3)}
        upstream = recording.normal(*shape)
        with tf.Graph().as_default(), tf.Session() as session:
            starts = {f"{key}_initializer": tf.constant_initializer(v) for key, v in given.items()}
            layer = tf.layers.BatchNormalization(**options, **starts)
            x = tf.placeholder(tf.float32, shape)
            trained, evaluated = layer(x, training=True), layer(x, training=False)
            step = [trained, tf.gradients(trained, x, upstream)[0], layer.updates]
            session.run(tf.global_variables_initializer())
            outputs, gradients, _ = zip(*[session.run(step, {x: batch}) for batch in batches])
            last = {"mean": layer.moving_mean, "variance": layer.moving_variance}
            last = session.run(dict(last, evaluated=evaluated), {x: batches[0]})
        recording.add(
            f"batch-norm-{index}",
            {"layer": f"BatchNorm{max(len(shape) - 2, 1)}d", "args": [3], "options": options},
            x=batches, upstream=upstream, output=outputs, d_x=gradients, **given, **last,
        )  # fmt: skip


def initializers(recording):
    for family in ("glorot", "he", "lecun"):
        for shape in ("uniform", "normal"):
            name = f"{family}_{shape}"
            with tf.Graph().as_default(), tf.Session() as session:
                values = session.run(getattr(tf.keras.initializers, name)(seed=0)([3, 3, 64, 160]))
            recording.add(f"initializer-{name}", {}, std=values.std(), peak=np.abs(values).max())


def main():
    recording = Recording()
    for record in (
        convolutions, transposed_convolutions, pools, resizes, dense_after_flatten, regularizers,
        batch_norms, initializers,
    ):  # fmt: skip
        record(recording)
    recording.save("layers.npz")
    recording = Recording()
    record_recurrent(recording)
    recording.save("recurrent.npz")


if __name__ == "__main__":
    main()
