"""Train with SparseML's Estimator, stop in mid-schedule, and record how TensorFlow goes on.

The Momentum run is the one that `torchport demo` bundles; the Adam run is a test fixture.
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from _sparseml import sparseml
from sklearn.datasets import load_digits

estimators = sparseml("tensorflow_v1.models.estimator")

ROOT = Path(__file__).resolve().parents[2]
TRAIN_ROWS, BATCH = 1500, 50
STOP, END = 120, 300  # the next mask update is at step 121

RECIPE = """\
modifiers:
  - !EpochRangeModifier
    start_epoch: 0.0
    end_epoch: 10.0
  - !LearningRateModifier
    start_epoch: 0.0
    lr_class: MultiStepLR
    lr_kwargs: {milestones: [7, 9], gamma: 0.3}
    init_lr: 0.05
  - !GMPruningModifier
    params: ["net/conv2/kernel", "net/logits/kernel"]
    init_sparsity: 0.1
    final_sparsity: 0.75
    start_epoch: 1.0
    end_epoch: 8.0
    update_frequency: 0.5
"""


class ModelFn(estimators.ClassificationEstimatorModelFn):
    def create_loss(self, net_outputs, labels, params):
        tf.add_to_collection("logits", net_outputs)
        loss = super().create_loss(net_outputs, labels, params)
        tf.add_to_collection("recorded_loss", loss)
        return loss


class Collect(tf.train.SessionRunHook):
    def __init__(self, collection):
        self.collection, self.values = collection, []

    def before_run(self, context):
        return tf.train.SessionRunArgs(tf.get_collection(self.collection)[0])

    def after_run(self, context, values):
        self.values.append(values.results)


def network(images, training):
    with tf.variable_scope("net"):
        x = tf.layers.conv2d(images, 8, 3, padding="same", use_bias=False, name="conv1")
        x = tf.nn.relu(tf.layers.batch_normalization(x, training=training, momentum=0.9, name="bn"))
        x = tf.layers.conv2d(x, 16, 3, 2, padding="same", activation=tf.nn.relu, name="conv2")
        return tf.layers.dense(tf.layers.flatten(x), 10, name="logits")


def model_fn(features, labels, mode, params):
    # SparseML never tells the network the mode, so each mode gets a model function of its own.
    made = ModelFn().create(network, mode == tf.estimator.ModeKeys.TRAIN)
    return made(features, labels, mode, params)


def record(target, optimizer, optimizer_params):
    digits = load_digits()
    x = (digits.images / 16).astype(np.float32)[..., None]
    y = np.eye(10, dtype=np.float32)[digits.target]

    def rows(part, batch):
        return lambda: tf.data.Dataset.from_tensor_slices((x[part], y[part])).batch(batch)

    def train_input():
        return rows(slice(TRAIN_ROWS), BATCH)().repeat()

    test_input = rows(slice(TRAIN_ROWS, None), len(x))
    os.chdir(tempfile.mkdtemp())  # relative paths keep this machine out of the files
    Path("recipe.yaml").write_text(RECIPE)
    params = {
        "loss": "cross_entropy",
        "metrics": ["accuracy"],
        "optimizer": optimizer,
        "optimizer_params": optimizer_params,
        "recipe_path": "recipe.yaml",
        "steps_per_epoch": TRAIN_ROWS // BATCH,
        "eval_every_n_steps": 30,
    }
    config = tf.estimator.RunConfig(tf_random_seed=0)
    estimator = tf.estimator.Estimator(model_fn, "run", config, params)
    estimator.train(train_input, max_steps=STOP)

    shutil.rmtree(target / "tf_run", ignore_errors=True)
    (target / "tf_run").mkdir(parents=True)
    for path in [*Path("run").glob(f"model.ckpt-{STOP}.*"), Path("recipe.yaml")]:
        shutil.copy(path, target / "tf_run")
    (target / "tf_run/checkpoint").write_text(f'model_checkpoint_path: "model.ckpt-{STOP}"\n')

    logits, losses = Collect("logits"), Collect("recorded_loss")
    at_stop = estimator.evaluate(test_input, hooks=[logits])
    estimator.train(train_input, max_steps=END, hooks=[losses])
    at_end = estimator.evaluate(test_input)
    np.savez_compressed(
        target / "tensorflow.npz",
        logits=logits.values[0],
        loss=at_stop["loss"],
        accuracy=at_stop["accuracy"],
        next_losses=np.array(losses.values),
        final_loss=at_end["loss"],
        final_accuracy=at_end["accuracy"],
    )


if __name__ == "__main__":
    record(
        ROOT / "torchport/demo/data", "MomentumOptimizer", {"learning_rate": 0.05, "momentum": 0.9}
    )
    record(ROOT / "tests/fixtures/estimator/adam", "AdamOptimizer", {"learning_rate": 0.01})
