"""Record TensorFlow 2 and Keras models, each in several formats, for tests/migrate."""

import tempfile
from pathlib import Path

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras
from _archive import pack


def convolutional(keras):
    layers = keras.layers
    return keras.Sequential([
        keras.Input([6, 5, 2]),
        layers.Conv2D(2, 3, padding="same", activation="tanh"),
        layers.BatchNormalization(scale=False),
        layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="tanh"),
        layers.SeparableConv2D(4, 2, activation="tanh"),
        layers.BatchNormalization(),
        layers.Conv2DTranspose(4, 2, activation="tanh"),
        layers.Conv2D(4, 2, activation="tanh"),
        layers.Flatten(),
        layers.Dense(3),
    ])  # fmt: skip


def recurrent(keras):
    layers = keras.layers
    return keras.Sequential([
        keras.Input([5], dtype="int32"),
        layers.Embedding(4, 4),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.GRU(3, return_sequences=True),
        layers.GRU(3, return_sequences=True, reset_after=False),
        layers.SimpleRNN(3),
    ])  # fmt: skip


def transformer(keras):
    layers = keras.layers
    x = inputs = keras.Input([5, 4])
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(4)(layers.Dense(6, "relu")(x)))
    return keras.Model(inputs, layers.Dense(3)(x[:, 0]))


def subclassed(keras):
    class Model(keras.Model):
        """Square layers whose names say nothing of their order."""

        def __init__(self):
            super().__init__()
            self.zebra = keras.layers.Dense(3, "tanh")
            self.middle = [keras.layers.Dense(3, "tanh") for _ in range(11)]
            self.aardvark = keras.layers.Dense(3)

        def call(self, x):
            for layer in (self.zebra, *self.middle, self.aardvark):
                x = layer(x)
            return x

    return Model()


def towers(keras):
    """Keras stores these by depth, so that the two branches are interleaved."""
    inputs, ends = keras.Input([3]), []
    for _ in range(2):
        x = keras.layers.Dense(3, "tanh")(inputs)
        ends.append(keras.layers.Dense(3, "tanh")(x))
    return keras.Model(inputs, keras.layers.Subtract()(ends))


def configured(keras):
    """Only the configuration, under these names, says which gates and which norm they are."""
    layers = keras.layers
    return keras.Sequential([
        keras.Input([5, 2]),
        layers.LSTM(3, recurrent_activation="hard_sigmoid", name="reader"),
        layers.BatchNormalization(center=False, name="steady"),
    ])  # fmt: skip


SAVERS = {
    "checkpoint": lambda model, folder: tf.train.Checkpoint(model=model).write(f"{folder}/ckpt"),
    "saved_model": lambda model, folder: model.save(str(folder), save_traces=False),
    "h5": lambda model, folder: model.save(f"{folder}/model.h5"),
    "weights": lambda model, folder: model.save_weights(f"{folder}/model.weights.h5"),
    "keras": lambda model, folder: model.save(f"{folder}/model.keras"),
}
MODELS = {
    convolutional: ([6, 5, 2], ["2-checkpoint", "2-h5", "2-saved_model", "3-keras"]),
    recurrent: ([5], ["2-checkpoint", "2-h5", "3-checkpoint", "3-keras", "3-weights"]),
    transformer: ([5, 4], ["2-checkpoint", "2-h5", "3-keras"]),
    towers: ([3], ["2-checkpoint", "2-h5", "3-keras"]),
    configured: ([5, 2], ["3-keras"]),
    subclassed: ([3], ["2-checkpoint", "3-checkpoint"]),
}


def record(build, shape, version, form, folder):
    keras = {"2": tf_keras, "3": keras3}[version]
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    random = np.random.RandomState(0)
    model = build(keras)
    x = random.randint(4, size=[8, *shape]) if build is recurrent else random.randn(8, *shape)
    x = x.astype(np.int32 if build is recurrent else np.float32)
    y = random.randn(8, 3).astype(np.float32)
    model(x)
    model.set_weights([w + 0.2 * random.rand(*w.shape) for w in model.get_weights()])
    arrays = {"x": x, "y": y}
    if build is subclassed:
        adam = keras.optimizers.Adam if version == "3" else keras.optimizers.legacy.Adam
        model.compile(adam(0.01, epsilon=1e-4), "mse", run_eagerly=True)
        model.fit(x, y, epochs=5, verbose=0)
    folder.mkdir()
    SAVERS[form](model, folder)
    arrays["outputs"] = model(x).numpy()
    if build is subclassed:
        arrays["losses"] = model.fit(x, y, epochs=20, verbose=0).history["loss"]
    np.savez(folder / "io.npz", **arrays)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for build, (shape, forms) in MODELS.items():
            for form in forms:
                record(build, shape, *form.split("-"), Path(scratch, f"{build.__name__}-{form}"))
        pack(Path(scratch), "tf2.tar.xz")


if __name__ == "__main__":
    main()
