"""Record TensorFlow 1.15 runs for tests/migrate: checkpoints, outputs and the losses that follow.

With TORCHPORT_SHARED set, it also records what four public models compute.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from _architectures import ARCHITECTURES
from _archive import FIXTURES, pack
from _public_models import record_public_models

WARM_UP, FOLLOWED, BATCH, BATCHES = 10, 20, 8, 5


def record_run(name, folder):
    build, shape, make_optimizer, dtype = ARCHITECTURES[name]
    random = np.random.RandomState(0)
    size = [BATCHES, BATCH, *shape]
    xs = (random.randint(4, size=size) if dtype is np.int32 else random.randn(*size)).astype(dtype)
    ys = random.randn(BATCHES, BATCH, 3).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        x, y = tf.placeholder(dtype, [None, *shape]), tf.placeholder(tf.float32, [None, 3])
        training = tf.placeholder_with_default(False, [])
        # With resource variables every gradient comes from the weights before the update.
        with tf.variable_scope("net", use_resource=name != "deep_dense"):
            output = build(x, training)
        loss = tf.reduce_mean(tf.square(output - y))
        optimizer = make_optimizer()
        gradients = optimizer.compute_gradients(loss)
        first = [g.values if isinstance(g, tf.IndexedSlices) else g for g, _ in gradients]
        with tf.control_dependencies([loss, *first, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]):
            update = optimizer.apply_gradients(gradients, tf.train.get_or_create_global_step())
        session.run(tf.global_variables_initializer())
        for variable in tf.trainable_variables():  # so that no two biases or gammas are alike
            value = session.run(variable)
            variable.load(value + 0.1 * random.standard_normal(value.shape), session)

        def step(index):
            feed = {x: xs[index % BATCHES], y: ys[index % BATCHES], training: True}
            return session.run([loss, update], feed)[0]

        for index in range(WARM_UP):
            step(index)
        tf.train.Saver().save(session, str(folder / "model.ckpt"), WARM_UP, write_state=False)
        outputs = session.run(output, {x: xs[0]})
        losses = [step(WARM_UP + index) for index in range(FOLLOWED)]
    np.savez(folder / "io.npz", x=xs, y=ys, outputs=outputs, losses=losses)


def record_variables(folder, values):
    """Save named values with no graph."""
    folder.mkdir()
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {name: tf.Variable(value) for name, value in values.items()}
        session.run(tf.global_variables_initializer())
        prefix = str(folder / "model.ckpt")
        tf.train.Saver(variables).save(session, prefix, write_meta_graph=False, write_state=False)


def record_odd_checkpoints(root):
    random = np.random.RandomState(1)

    def normal(*shape):
        return random.randn(*shape).astype(np.float32)

    def dense(scope, *shape):
        return {f"{scope}/kernel": normal(*shape), f"{scope}/bias": normal(shape[-1])}

    def mask(*shape):
        return (normal(*shape) > 0).astype(np.float32)

    one = np.ones([1, 1], np.float32)
    state = {"fc/kernel/Adam": normal(2, 3), "fc/kernel/Adam_1": normal(2, 3) ** 2}
    state.update({"fc/bias/Adam": normal(3), "fc/bias/Adam_1": normal(3) ** 2})
    checkpoints = {
        "averages": {"w": one, "w/ExponentialMovingAverage": 2 * one},
        "stray": {**dense("fc", 2, 3), **state, "global_step": 7, "stray": normal(5)},
        "twins": {**dense("left", 3, 3), **dense("right", 3, 3)},
        "underflow": {
            **dense("fc", 2, 3), **state, "global_step": 500000,
            "beta1_power": 0.0, "beta2_power": 0.0,
        },
        "pruned": {
            **dense("net/conv", 2, 2, 2, 3), **dense("net/fc", 12, 4), "global_step": 40,
            "net/fc/MatMul_nm_ks/0123/nm_mask": mask(12, 4),
            "net/conv/Conv2D_nm_ks/0123/nm_mask": mask(2, 2, 2, 3),
        },
        "loose_mask": {
            "w1": normal(3, 3), "w2": normal(3, 3), "MatMul_1_nm_ks/0123/nm_mask": mask(3, 3),
        },
    }  # fmt: skip
    for name, values in checkpoints.items():
        record_variables(root / name, values)


def record_two_adams(folder):
    """Two networks with an Adam each. The first makes three updates and the second seven."""
    folder.mkdir()
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(0)
        updates = []
        for name, count in (("generator", 3), ("critic", 7)):
            loss = tf.reduce_sum(tf.layers.dense(tf.ones([1, 2]), 2, name=name))
            updates += [tf.train.AdamOptimizer().minimize(loss)] * count
        session.run(tf.global_variables_initializer())
        for update in updates:
            session.run(update)
        tf.train.Saver().save(session, str(folder / "model.ckpt"), 10, write_state=False)
        tf.io.write_graph(session.graph, str(folder), "graph.pbtxt")


def record_keras_weights(folder):
    """A weights-only HDF5 file, which does not record that the gates are hard_sigmoid."""
    folder.mkdir()
    x = np.random.RandomState(0).randn(8, 5, 2).astype(np.float32)
    with tf.Graph().as_default(), tf.Session().as_default():
        tf.set_random_seed(0)
        model = tf.keras.Sequential([tf.keras.layers.LSTM(3, input_shape=[5, 2])])
        model.save_weights(str(folder / "model.h5"))
        np.savez(folder / "io.npz", x=x, outputs=model.predict(x))


def main():
    tf.logging.set_verbosity(tf.logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for name in ARCHITECTURES:
            (root / name).mkdir()
            record_run(name, root / name)
        record_odd_checkpoints(root)
        record_two_adams(root / "two_adams")
        record_keras_weights(root / "lstm-1-weights")
        pack(root, "tf1.tar.xz")
    if os.environ.get("TORCHPORT_SHARED"):
        arrays = record_public_models(Path(os.environ["TORCHPORT_SHARED"]) / "checkpoints")
        np.savez_compressed(FIXTURES / "public_models.npz", **arrays)


if __name__ == "__main__":
    main()
