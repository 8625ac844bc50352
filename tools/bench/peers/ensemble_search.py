"""The digits search on AdaNet 0.8.0. Arguments: iterations, steps in each, seed."""

import sys
import tempfile
from pathlib import Path

import adanet
import numpy as np
import tensorflow as tf
from adanet.examples import simple_dnn

DIGITS = Path(__file__).resolve().parents[3] / "torchport/demo/data/digits.npz"


def main(iterations, steps, seed):
    tf.logging.set_verbosity(tf.logging.ERROR)
    digits = np.load(str(DIGITS))
    x = digits["images"].reshape(-1, 64).astype(np.float32) / 16
    y = digits["labels"].astype(np.int64)

    def batches(rows):
        return tf.data.Dataset.from_tensor_slices(({"x": x[rows]}, y[rows])).batch(50)

    with tempfile.TemporaryDirectory() as folder:
        estimator = adanet.Estimator(
            head=tf.contrib.estimator.multi_class_head(10),
            subnetwork_generator=simple_dnn.Generator(
                feature_columns=[tf.feature_column.numeric_column("x", shape=[64])],
                optimizer=tf.train.AdamOptimizer(0.01),
                layer_size=32,
                learn_mixture_weights=True,
                seed=seed,
            ),
            max_iteration_steps=steps,
            adanet_lambda=0.001,
            model_dir=folder,
        )
        estimator.train(lambda: batches(slice(1500)).repeat(), max_steps=iterations * steps)
        print(estimator.evaluate(lambda: batches(slice(1500, None)))["accuracy"])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
