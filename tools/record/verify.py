"""Save two small TensorFlow 1.15 models, and run the shipped recorder on each, as a user would."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
RECORDER = str(ROOT / "torchport/migrate/record_outputs.py")
FIXTURES = ROOT / "tests/fixtures/verify"


def convnet():
    image = tf.placeholder(tf.float32, [None, 8, 8, 2], name="image")
    training = tf.placeholder(tf.bool, [], name="is_training")
    x = tf.layers.conv2d(image, 3, 3, padding="same", activation=tf.nn.relu, name="conv1")
    x = tf.layers.conv2d(x, 4, 3, strides=2, padding="same", name="conv2")
    x = tf.nn.relu(tf.layers.batch_normalization(x, training=training, name="norm"))
    x = tf.layers.average_pooling2d(x, 3, 1, padding="same", name="pool")
    x = tf.layers.dropout(tf.layers.flatten(x), training=training)
    logits = tf.layers.dense(x, 5, name="fc")
    tf.nn.softmax(logits, name="probabilities")


def tagger():
    tokens = tf.placeholder(tf.int32, [None, None], name="tokens")
    lengths = tf.placeholder(tf.int32, [None], name="lengths")
    x = tf.nn.embedding_lookup(tf.get_variable("embedding", [11, 3]), tokens)
    x, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(4), x, lengths, dtype=tf.float32)
    scores = tf.layers.dense(x, 2, name="fc")
    inputs = {"tokens": tokens, "lengths": lengths}
    return inputs, {"scores": scores, "tags": tf.argmax(scores, -1)}


def randomized_session():
    session, random = tf.Session(), np.random.RandomState(0)
    for variable in tf.global_variables():
        low, high = (0.01, 0.1) if "variance" in variable.name else (-0.5, 0.5)
        variable.load(random.uniform(low, high, variable.shape), session)
    return session


def record(*arguments):
    subprocess.run([sys.executable, RECORDER, *arguments], check=True)


def main():
    for name in ("convnet", "tagger"):
        shutil.rmtree(str(FIXTURES / name), ignore_errors=True)
    FIXTURES.mkdir(parents=True, exist_ok=True)
    os.chdir(str(FIXTURES))
    with tf.Graph().as_default():
        convnet()
        saver = tf.train.Saver(save_relative_paths=True)
        saver.save(randomized_session(), "convnet/model.ckpt")
    with tf.Graph().as_default():
        inputs, outputs = tagger()
        tf.saved_model.simple_save(randomized_session(), "tagger", inputs, outputs)
    tokens = np.random.RandomState(1).randint(0, 11, (3, 6))
    np.savez("batch.npz", tokens=tokens, lengths=[6, 2, 4])
    inference = ["--outputs", "fc/BiasAdd", "--feed", "is_training=false"]
    record("convnet", *inference, "-o", "convnet.npz", "--force")
    record("tagger", "--data", "batch.npz", "-o", "tagger.npz", "--force")
    os.remove("batch.npz")


if __name__ == "__main__":
    main()
