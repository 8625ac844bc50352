"""Record 20 steps of a BaseModel's training graph in TensorFlow 1, on one tower and on two.

The data repeats before it is batched, tower i takes every n-th example from i, the loss includes
the regularizers, gradients are averaged, and only tower 0 updates batch norm.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/models/base_model"
BATCH_SIZE, LEARNING_RATE, STEPS = 8, 0.02, 20
TRAINING, TEST = slice(0, 52), slice(52, 75)


def network(image, training):
    with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
        x = tf.layers.conv2d(image, 4, 3, strides=2, padding="same", use_bias=False, name="conv")
        x = tf.nn.relu(tf.layers.batch_normalization(x, momentum=0.9, training=training, name="bn"))
        regularizer = tf.keras.regularizers.l2(0.01)
        return tf.layers.dense(tf.layers.flatten(x), 10, kernel_regularizer=regularizer, name="fc")


def training_graph(images, labels, towers):
    dataset = tf.data.Dataset.from_tensor_slices((images, labels))
    image, label = dataset.repeat().batch(BATCH_SIZE * towers).make_one_shot_iterator().get_next()
    losses = []
    for tower in range(towers):
        logits = network(image[tower::towers], training=True)
        losses.append(tf.losses.sparse_softmax_cross_entropy(label[tower::towers], logits))
        if tower == 0:
            updates = tf.get_collection(tf.GraphKeys.UPDATE_OPS)
    loss = tf.reduce_mean(losses) + tf.losses.get_regularization_loss()
    step = tf.Variable(0, trainable=False, name="global_step")
    with tf.control_dependencies(updates):
        return loss, tf.train.RMSPropOptimizer(LEARNING_RATE).minimize(loss, step)


def record(images, labels, towers):
    """Both runs start from the same checkpoint, which the first one writes."""
    tf.reset_default_graph()
    tf.set_random_seed(0)
    loss, train = training_graph(images[TRAINING], labels[TRAINING], towers)
    logits = network(tf.constant(images[TEST]), training=False)
    saver = tf.train.Saver(save_relative_paths=True)
    prefix = str(FIXTURES / "model.ckpt")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        if towers > 1:
            saver.restore(session, prefix + "-0")
        losses = []
        for step in range(STEPS):
            if towers == 1 and step in (0, 10):
                saver.save(session, prefix, global_step=step, write_meta_graph=False)
            losses.append(float(session.run([loss, train])[0]))
        return {"losses": losses, "logits": session.run(logits).tolist()}


if __name__ == "__main__":
    shutil.rmtree(str(FIXTURES), ignore_errors=True)
    FIXTURES.mkdir(parents=True)
    digits = np.load(str(ROOT / "torchport/demo/data/digits.npz"))
    images = digits["images"][..., None].astype(np.float32) / 16
    runs = {towers: record(images, digits["labels"].astype(np.int64), towers) for towers in (1, 2)}
    (FIXTURES / "towers.json").write_text(json.dumps(runs) + "\n")
