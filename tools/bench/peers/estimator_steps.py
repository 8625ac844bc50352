"""TensorFlow 1.15's Estimator on the training benchmark's models. Prints the seconds per step."""

import statistics
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

SHAPES = {"mlp": (784,), "conv": (32, 32, 3), "lstm": (50, 32)}


def mlp(x):
    for units in (256, 128):
        x = tf.layers.dense(x, units, tf.nn.relu)
    return x


def conv(x):
    for filters, stride in ((32, 1), (64, 2), (128, 2)):
        x = tf.layers.conv2d(x, filters, 3, stride, "same", use_bias=False)
        x = tf.nn.relu(tf.layers.batch_normalization(x, training=True))
    return tf.reduce_mean(x, (1, 2))


def lstm(x):
    return tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(128), x, dtype=tf.float32)[1].h


class Clock(tf.train.SessionRunHook):
    def __init__(self):
        self.times = []

    def after_run(self, context, values):
        self.times.append(time.perf_counter())


def main(name, window, windows):
    def model_fn(features, labels, mode):
        logits = tf.layers.dense({"mlp": mlp, "conv": conv, "lstm": lstm}[name](features), 10)
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            train_op = tf.train.AdamOptimizer().minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    random = np.random.RandomState(0)
    x = random.randn(2048, *SHAPES[name]).astype(np.float32)
    y = random.randint(10, size=len(x))

    def input_fn():
        return tf.data.Dataset.from_tensor_slices((x, y)).batch(64).repeat().prefetch(2)

    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        tf.estimator.Estimator(model_fn, folder).train(input_fn, [clock], (windows + 2) * window)
    print(statistics.median(np.diff(clock.times[window::window])) / window)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
