"""Record TensorFlow 1 layers and training settings that need care in a port. Run with 1.15."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from _archive import pack


def slopes(x):
    for name in ("first", "second"):
        with tf.variable_scope(name):
            x = tf.layers.dense(x, 4)
            x = tf.maximum(x, 0.0) + tf.get_variable("alpha", [4]) * tf.minimum(x, 0.0)
    return x


def cudnn_gru(x):
    cell = tf.contrib.cudnn_rnn.CudnnCompatibleGRUCell(4)
    return tf.nn.dynamic_rnn(tf.nn.rnn_cell.MultiRNNCell([cell]), x, dtype=tf.float32)[0]


def clipped_cell(x):
    return tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(4, cell_clip=0.2), x, dtype=tf.float32)[0]


def weight_norm(x):
    for name in ("first", "second"):
        with tf.variable_scope(name):
            kernel = tf.nn.l2_normalize(tf.get_variable("V", [4, 4]), 0) * tf.get_variable("g", [4])
            x = tf.tanh(tf.matmul(x, kernel) + tf.get_variable("b", [4]))
    return x


def spectral_norm(x):
    with tf.variable_scope("dense"):
        kernel, u = tf.get_variable("kernel", [4, 3]), tf.get_variable("u", [1, 3], trainable=False)
        right = tf.nn.l2_normalize(tf.matmul(u, kernel, transpose_b=True))
        sigma = tf.norm(tf.matmul(right, kernel))  # one more step of the power iteration
        return tf.matmul(x, kernel / sigma) + tf.get_variable("bias", [3])


def centered(x):
    return tf.layers.dense(x - tf.get_variable("pixel_means", [4], trainable=False), 3)


def leaky(x):
    for _ in range(3):
        x = tf.nn.leaky_relu(tf.layers.dense(x, 4), 0.2)
    return x


def colon_keys(x):
    return tf.layers.dense(tf.layers.batch_normalization(tf.layers.dense(x, 4)), 4)


def regularized(x):
    penalty = tf.contrib.layers.l2_regularizer(0.1)
    y = tf.layers.dense(tf.layers.dense(x, 5, tf.tanh, kernel_regularizer=penalty), 2)
    error = tf.losses.mean_squared_error(tf.placeholder(tf.float32, [None, 2], "labels"), y)
    loss = tf.add(error, tf.losses.get_regularization_loss(), "loss")
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, tf.trainable_variables()), 0.5)
    steps = tf.train.get_or_create_global_step()
    pairs = zip(gradients, tf.trainable_variables())
    tf.train.MomentumOptimizer(0.05, 0.9).apply_gradients(pairs, steps, "train")
    return y


def record(build, folder):
    random = np.random.RandomState(0)
    shape = [5, 3] if build in (cudnn_gru, clipped_cell) else [4]
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [None, *shape], "x")
        y = tf.identity(build(x), "y")
        session.run(tf.global_variables_initializer())
        for variable in tf.global_variables():
            if variable.dtype.is_floating and "variance" not in variable.name:
                variable.load(0.6 * random.randn(*variable.shape.as_list()), session)
        keys = {v.name: v for v in tf.global_variables()} if build is colon_keys else None
        tf.train.Saver(keys, save_relative_paths=True).save(session, str(folder / "model"))
        batch = random.randn(8, *shape).astype(np.float32)
        np.savez(folder / "io.npz", x=batch[None], outputs=session.run(y, {x: batch}))


def clipped_lookups():
    """One step at rate 1 on a table of zeros, for each way to clip."""
    tables = {}
    for name in ("norm", "value"):
        with tf.Graph().as_default(), tf.Session() as session:
            table = tf.Variable(tf.zeros([3, 2]))
            loss = tf.reduce_sum(tf.nn.embedding_lookup(table, [0, 0, 0, 1]) * [2.0, -0.25])
            (gradient,) = tf.gradients(loss, table)
            by_norm = tf.clip_by_global_norm([gradient], 1.0)[0][0]
            clipped = by_norm if name == "norm" else tf.clip_by_value(gradient, -1.0, 1.0)
            session.run(table.initializer)
            session.run(tf.train.GradientDescentOptimizer(1.0).apply_gradients([(clipped, table)]))
            tables[name] = session.run(table)
    return tables


def depthwise_deviations():
    found = {}
    for name in ("he_normal", "lecun_uniform", "glorot_uniform"):
        with tf.Graph().as_default(), tf.Session() as session:
            initializer = getattr(tf.keras.initializers, name)(seed=0)
            found[name] = session.run(initializer([3, 3, 256, 2])).std()
    return found


def main():
    models = [slopes, cudnn_gru, clipped_cell, weight_norm, spectral_norm, centered, leaky]
    with tempfile.TemporaryDirectory() as scratch:
        for build in [*models, colon_keys, regularized]:
            record(build, Path(scratch, build.__name__))
        Path(scratch, "rules").mkdir()
        np.savez(Path(scratch, "rules/io.npz"), **clipped_lookups(), **depthwise_deviations())
        pack(Path(scratch), "layers.tar.xz")


if __name__ == "__main__":
    main()
