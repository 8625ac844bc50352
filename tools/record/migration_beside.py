"""Record graphs that a correct port does not follow op by op, and ways to train. Run with 1.15."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from _archive import pack

dense = tf.layers.dense


def network(x, last=None, **options):
    return dense(dense(x, 6, tf.tanh, **options), 3, last)


def error(y):
    return tf.reduce_mean(tf.square(y - tf.placeholder(tf.float32, [None, 3], "labels")))


def softmax(x):
    return network(x, tf.nn.softmax)


def last_leaky(x):
    return network(x, tf.nn.leaky_relu)


def sampled(x):
    mean = network(x)
    return dense(mean + tf.random_normal(tf.shape(mean)), 2)


def two_networks(x):
    with tf.variable_scope("online"):
        y = network(x)
    with tf.variable_scope("target"):
        network(tf.placeholder(tf.float32, [None, 4], "next"))
    return y


def fixed_batch(x):
    return dense(tf.reshape(dense(x, 6, tf.tanh), [8, -1]), 3)


def flat_images(x):
    return dense(
        tf.layers.flatten(tf.tanh(tf.layers.conv2d(tf.reshape(x, [-1, 2, 2, 1]), 3, 1))), 3
    )


def training_norm(x):
    return dense(tf.tanh(tf.layers.batch_normalization(dense(x, 6), training=True)), 3)


def trained(make_optimizer, build=network):
    def train(x):
        y = build(x)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            make_optimizer().minimize(error(y), tf.train.get_global_step(), name="train")
        return y

    return train


def decayed():
    return tf.train.AdamOptimizer(
        tf.train.exponential_decay(0.1, tf.train.get_global_step(), 2, 0.5)
    )


def constrained(x):
    return network(x, kernel_constraint=lambda kernel: tf.clip_by_value(kernel, -1, 1))


MODELS = {
    x.__name__: x for x in (softmax, last_leaky, sampled, two_networks, fixed_batch, flat_images)
}
RUNS = {
    "training_norm": trained(tf.train.AdamOptimizer, training_norm),
    "decayed_rate": trained(decayed),
    "stored_rate": trained(lambda: tf.train.AdamOptimizer(tf.Variable(0.025, False, name="lr"))),
    "nadam": trained(tf.contrib.opt.NadamOptimizer),
    "constrained": trained(tf.train.AdamOptimizer, constrained),
}


def record(name, build, folder):
    random = np.random.RandomState(0)
    batch, labels = (random.randn(8, size).astype(np.float32) for size in (4, 3))
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        x = tf.placeholder(tf.float32, [8 if build is fixed_batch else None, 4], "x")
        tf.train.get_or_create_global_step()
        y = build(x)
        session.run(tf.global_variables_initializer())
        for _ in range(4 * (name in RUNS)):
            session.run("train", {x: batch, "labels:0": labels})
        tf.train.Saver(save_relative_paths=True).save(session, str(folder / "model"))
        np.savez(folder / "io.npz", x=batch[None], outputs=session.run(y, {x: batch}))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, build in {**MODELS, **RUNS}.items():
            record(name, build, Path(scratch, f"beside_{name}"))
        pack(Path(scratch), "beside.tar.xz")


if __name__ == "__main__":
    main()
