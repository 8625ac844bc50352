"""Conditions, loops and functions."""

import tensorflow as tf
from tensorflow.python.framework import function

from _graphs.cases import floats, model

layers = tf.layers
VECTORS = floats("x", "B", 4)
SEQUENCES = floats("x", "B", "T", 4)


def is_small_batch(x):
    """True at the first recorded size and false at the second, so that both branches run."""
    return tf.shape(x)[0] < 3


@model(VECTORS)
def cond(x):
    return tf.cond(is_small_batch(x), lambda: layers.dense(x, 3), lambda: x[:, :3] * 2)


@model(VECTORS)
def cond_nested(x):
    y = layers.dense(x, 4)

    def inner(sign):
        positive = sign * tf.reduce_sum(y) > 0
        return tf.cond(positive, lambda: (tf.tanh(y), 1.0), lambda: (y * x, tf.reduce_max(x)))

    first = tf.cond(is_small_batch(x), lambda: inner(1), lambda: inner(-1))
    second = tf.cond(is_small_batch(x), lambda: inner(-1), lambda: inner(1))
    return [*first, *second]


@model(VECTORS)
def case(x):
    size = tf.shape(x)[0]
    branches = [(size > 9, lambda: x), (size > 2, lambda: layers.dense(x, 4))]
    return tf.case(branches, lambda: -x)


@model(VECTORS)
def while_until_small(x):
    def halve(count, y):
        return count + 1, tf.tanh(layers.dense(y, 4, use_bias=False)) * 0.5

    return tf.while_loop(lambda count, y: tf.reduce_max(tf.abs(y)) > 0.01, halve, [0, x])


@model(VECTORS)
def while_growing(x):
    def append(index, y):
        return index + 1, tf.concat([y, tf.sin(y[:, -1:] + y[:, -2:-1])], 1)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, None])]
    return tf.while_loop(lambda index, y: index < tf.shape(x)[0], append, [0, x], shapes)[1]


def rows_of_pixels(sequences):
    """With one step, this would be a `Flatten`, so it shows whether a length was assumed."""
    return tf.reshape(layers.conv2d(sequences[:, :, None], 2, 1), [-1, 2])


@model(SEQUENCES)
def cond_of_two_shapes(x):
    return rows_of_pixels(
        tf.cond(is_small_batch(x), lambda: tf.reduce_mean(x, 1, keepdims=True), lambda: x)
    )


@model(SEQUENCES)
def while_growing_from_one_step(x):
    def append(index, y, total):
        total += tf.reduce_sum(tf.reduce_max(rows_of_pixels(y), 1))
        return index + 1, tf.concat([y, tf.sin(y[:, -1:])], 1), total

    start = [0, tf.reduce_mean(x, 1, keepdims=True), 0.0]
    shapes = [tf.TensorShape(shape) for shape in ([], [None, None, 4], [])]
    _, y, total = tf.while_loop(lambda index, *_: index < tf.shape(x)[0], append, start, shapes)
    return tf.reshape(layers.conv2d(y[:, :, None], 1, 1), [-1, 1]), total


@model(VECTORS)
def while_with_cond(x):
    def step(index, y, seen):
        y = tf.cond(tf.equal(index % 2, 0), lambda: y * 0.5, lambda: y + x)
        return index + 1, y, seen.write(index, y)

    seen = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False)
    _, y, seen = tf.while_loop(lambda index, *_: index < 5, step, [0, x, seen])
    return y, seen.stack(), seen.concat()


@model(SEQUENCES)
def cond_with_while(x):
    return tf.cond(is_small_batch(x), lambda: tf.foldr(tf.subtract, x), lambda: x[0])


@model(SEQUENCES)
def map_fn(x):
    return tf.map_fn(lambda row: (layers.dense(row, 2), tf.argmax(row)), x, (tf.float32, tf.int64))


@model(SEQUENCES)
def map_fn_nested(x):
    scale = tf.get_variable("scale", [4])
    return tf.map_fn(lambda row: tf.map_fn(lambda y: tf.cumsum(y * scale) + row[0], row), x)


@model(SEQUENCES)
def scan(x):
    steps, decay = tf.transpose(x, [1, 0, 2]), tf.get_variable("decay", [4])
    forward = tf.scan(lambda total, y: total * decay + y, steps)
    return forward, tf.scan(tf.maximum, steps, tf.zeros_like(steps[0]), reverse=True)


@model(SEQUENCES)
def scan_by_hand_rnn(x):
    kernel, recurrent = tf.get_variable("U", [4, 3]), tf.get_variable("W", [3, 3])

    def step(state, y):
        return tf.tanh(tf.matmul(y, kernel) + tf.matmul(state, recurrent))

    return tf.scan(step, tf.transpose(x, [1, 0, 2]), tf.zeros([tf.shape(x)[0], 3]))[-1]


@model(VECTORS)
def defun(x):
    @function.Defun(tf.float32, tf.float32)
    def gated(a, b):
        return a * tf.sigmoid(b), a - b

    return gated(*gated(layers.dense(x, 4), x))


@model(VECTORS, resource=True)
def functional_control_flow(x):
    """TensorFlow 2's `If` and `While`, which 1.15 writes on request."""
    weights = tf.get_variable("weights", [4, 4])
    tf.enable_control_flow_v2()
    try:
        y = tf.cond(is_small_batch(x), lambda: tf.matmul(x, weights), lambda: -x)
        return tf.scan(lambda total, row: tf.tanh(total + row), y)
    finally:
        tf.disable_control_flow_v2()
