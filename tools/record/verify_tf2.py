"""Run the shipped recorder on current TensorFlow: on a Keras SavedModel, and on a TF1 graph."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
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


def main():
    os.chdir(ROOT / "tests/fixtures/verify")
    save_keras_model()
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
