"""Run the shipped recorder on steps of training. Run with TensorFlow 1.15."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

ROOT = Path(__file__).resolve().parents[2]
OPTIONS = "--outputs y --loss loss --train-op train --steps 8 --shape x=4,4 --range labels=0,3"
LEAVES = {"kernel": "weight", "gamma": "weight", "beta": "bias", "bias": "bias"}


def record(run, name, *options):
    output = ROOT / "tests/fixtures/verify" / name
    command = [sys.executable, ROOT / "torchport/migrate/record_outputs.py", run, *OPTIONS.split()]
    subprocess.check_call([*command, *options, "--force", "-o", output])
    return output


def past_an_unknown_op(scratch):
    with tarfile.open(ROOT / "tests/fixtures/migration/layers.tar.xz") as archive:
        archive.extractall(scratch)
    run = Path(scratch, "regularized")
    meta = MetaGraphDef.FromString((run / "model.meta").read_bytes())
    meta.graph_def.node.add(name="logged", op="CustomLogger", input=["y"])
    (run / "model.meta").write_bytes(meta.SerializeToString())
    (run / "checkpoint").unlink()
    record(run, "training.npz")


def bias_before_a_norm(scratch):
    """That bias has no gradient but rounding, of which Adam makes whole steps."""
    tf.set_random_seed(0)
    x, labels = (
        tf.placeholder("float32", [None, n], name) for n, name in [(4, "x"), (2, "labels")]
    )
    hidden = tf.layers.dense(x, 8, bias_initializer=tf.random_normal_initializer())
    training = tf.placeholder_with_default(False, [], "training")
    hidden = tf.tanh(tf.layers.batch_normalization(hidden, training=training))
    y = tf.identity(tf.layers.dense(hidden, 2), "y")
    loss = tf.reduce_mean(tf.square(y - labels), name="loss")
    tf.train.AdamOptimizer(0.01, epsilon=1e-12).minimize(loss, name="train")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        run = tf.train.Saver().save(session, f"{scratch}/norm")
        start = {tuple(v.op.name.split("/")): session.run(v) for v in tf.trainable_variables()}
    output = record(run, "training_norm.npz", "--train-feed", "training=true")
    start = {f"start/{layer}/{LEAVES[leaf]}": value for (layer, leaf), value in start.items()}
    np.savez_compressed(output, **dict(np.load(output)), **start)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        past_an_unknown_op(folder)
        bias_before_a_norm(folder)
