"""Run the shipped recorder on current TensorFlow: on a Keras SavedModel, and on a TF1 graph."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras

ROOT = Path(__file__).resolve().parents[2]
RECORDER = ROOT / "torchport/migrate/record_outputs.py"


def save_keras_model():
    signal, extra = keras.Input((6, 2), name="signal"), keras.Input((3,), name="extra")
    x = keras.layers.Conv1D(4, 3, activation="relu", name="conv")(signal)
    x = keras.layers.BatchNormalization(name="norm")(x)
    x = keras.layers.Concatenate()([keras.layers.GlobalAveragePooling1D()(x), extra])
    outputs = [keras.layers.Dense(2, name="mean")(x), keras.layers.Dense(1, name="gate")(x)]
    model, random = keras.Model([signal, extra], outputs), np.random.RandomState(0)
    model.set_weights([random.uniform(0.05, 1, weight.shape) for weight in model.weights])
    shutil.rmtree("keras", ignore_errors=True)
    model.save("keras")
    os.rmdir("keras/assets")


def record_closed_signatures():
    """Signatures that the recorder cannot open up: with a lookup table, and a sparse output."""
    module = tf.Module()
    table = tf.lookup.KeyValueTensorInitializer([0], [3.0])
    module.table = tf.lookup.StaticHashTable(table, 0.0)
    functions = {
        "table": lambda x: {"y": x * module.table.lookup(tf.constant(0))},
        "sparse": lambda x: {"a": tf.sparse.from_dense(x), "y": 3 * x},
    }
    spec = tf.TensorSpec([None, 2], name="x")
    signatures = {name: tf.function(function, [spec]) for name, function in functions.items()}
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures)
        for name in signatures:
            arguments = [folder, "--signature", name, "-o", f"{name}.npz", "--force"]
            subprocess.run([sys.executable, RECORDER, *arguments], check=True)


def record_awkward_keras_files():
    """Half precision, inputs that are used out of order, and an RNN that writes dropout's seed."""
    cases = [(tf.keras, "awkward.keras", "float16"), (keras, "awkward.h5", "mixed_float16")]
    for library, file, policy in cases:
        library.utils.set_random_seed(0)
        library.mixed_precision.set_global_policy(policy)
        late, early = (library.Input((3, 2), name=name) for name in ("late-Input", "early-Input"))
        x = library.layers.LSTM(2, recurrent_dropout=0.2, return_sequences=True)(early)
        x = library.layers.Concatenate()([x, late])
        library.Model([late, early], library.layers.Dense(2)(x)).save(file)
        library.mixed_precision.set_global_policy("float32")
        arguments = [file, "--no-layers", "-o", f"{file}.npz", "--force"]
        subprocess.run([sys.executable, RECORDER, *arguments], check=True)


def main():
    os.chdir(ROOT / "tests/fixtures/verify")
    save_keras_model()
    record_closed_signatures()
    record_awkward_keras_files()
    inference = ["--outputs", "fc/BiasAdd", "probabilities", "--feed", "is_training=false"]
    for arguments in (
        ["keras", "-o", "keras.npz"],
        [
            "convnet/model.ckpt.meta",
            *inference,
            "--tensors",
            "conv2/BiasAdd",
            "-o",
            "convnet_tf2.npz",
        ],
    ):
        subprocess.run([sys.executable, RECORDER, *arguments, "--force"], check=True)


if __name__ == "__main__":
    main()
