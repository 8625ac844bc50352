"""Record models whose order or layout only a graph or a configuration gives, with TensorFlow 2."""

import tempfile
from pathlib import Path

import keras as keras3
import numpy as np
import tensorflow as tf
import tf_keras
from _archive import pack

MAP = [4, 3, 2]


def backwards(keras):
    """Its layers run in neither the order they were made nor that of the alphabet."""

    class Backwards(keras.Model):
        def __init__(self):
            super().__init__()
            self.c, self.a, self.b = (keras.layers.Dense(4, "tanh") for _ in range(3))

        def call(self, x):
            return self.a(self.c(self.b(x)))

    return Backwards()


def looped(keras):
    """Two layers run in a loop, and the last in a branch."""

    class Looped(keras.Model):
        def __init__(self):
            super().__init__()
            self.c, self.a, self.b = (keras.layers.Dense(4, "tanh") for _ in range(3))
            for layer in (self.c, self.a, self.b):
                layer.build([None, 4])

        def call(self, x):
            step = lambda i, x: (i + 1, self.c(self.b(x)))  # noqa: E731
            x = tf.while_loop(lambda i, _: i < 1, step, [tf.constant(0), x])[1]
            return tf.cond(tf.size(x) > 0, lambda: self.a(x), lambda: x)

    return Looped()


def moved(move):
    def build(keras):
        class Moved(keras.Model):
            def __init__(self):
                super().__init__()
                self.conv, self.head = keras.layers.Conv2D(5, 1), keras.layers.Dense(4)

            def call(self, x):
                return self.head(tf.reshape(move(self.conv(x)), [-1, 60]))

        return Moved()

    return build


def permuted(keras):
    layers = keras.layers
    stack = [layers.Conv2D(5, 1), layers.Permute([3, 1, 2]), layers.Flatten(), layers.Dense(4)]
    model = keras.Sequential([keras.Input(MAP), *stack])
    model.compile(keras.optimizers.SGD(0.05, clipnorm=0.5), "mse")
    return model


def towers(keras):
    """The second layer of the right tower is made, and stored, before that of the left."""
    layers, x = keras.layers, keras.Input([4])
    left = layers.Dense(4, "tanh")(layers.Dense(3, "tanh")(x))
    right = layers.Dense(4, "tanh")(layers.Dense(5, "tanh")(x))
    right, left = layers.Dense(4, "tanh")(right), layers.Dense(4, "tanh")(left)
    return keras.Model(x, layers.Subtract()([right, left]))


def gated(keras):
    layers, x = keras.layers, keras.Input([4])
    gate, value = layers.Dense(4, "sigmoid")(x), layers.Activation("tanh")(layers.Dense(4)(x))
    return keras.Model(x, layers.Multiply()([gate, value]))


def sequence(keras):
    layers, x = keras.layers, keras.Input([6, 4])
    y = layers.BatchNormalization()(layers.Conv1D(4, 3, padding="same")(x))
    y = layers.Bidirectional(layers.LSTM(2, return_sequences=True))(y)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 2)(y, y))
    return keras.Model(x, layers.Dense(4)(layers.GRU(4)(y)))


MODELS = {
    "backwards": (backwards, [4], "2-saved 3-saved"),
    "looped": (looped, [4], "2-saved"),
    "transposed": (moved(lambda x: tf.transpose(x, [0, 3, 1, 2])), MAP, "2-saved 3-saved"),
    "einsum": (moved(lambda x: tf.einsum("nhwc->nchw", x)), MAP, "2-saved"),
    "computed": (moved(lambda x: tf.transpose(x, tf.argsort([0, 2, 3, 1]))), MAP, "2-saved"),
    "permuted": (permuted, MAP, "2-untraced"),
    "towers": (towers, [4], "2-h5 2-saved 2-untraced 3-keras 3-saved"),
    "gated": (gated, [4], "2-h5 3-keras"),
    "sequence": (sequence, [6, 4], "2-saved 3-saved"),
}


def record(build, shape, version, form, folder):
    keras = {"2": tf_keras, "3": keras3}[version]
    keras.backend.clear_session()
    random, model = np.random.RandomState(0), build(keras)
    x = random.randn(8, *shape).astype(np.float32)
    model(x)
    model.set_weights(
        [
            0.3 + 0.4 * random.rand(*w.shape) if w.ndim == 1 else 0.4 * random.randn(*w.shape)
            for w in model.get_weights()
        ]
    )
    folder.mkdir()
    if form in ("h5", "keras"):
        model.save(str(folder / f"model.{form}"))
    elif version == "2":
        model.save(str(folder), save_traces=form == "saved")
    else:
        model.export(str(folder), verbose=False)
    np.savez(folder / "io.npz", x=x, outputs=model(x).numpy())


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, (build, shape, forms) in MODELS.items():
            for form in forms.split():
                record(build, shape, *form.split("-"), Path(scratch, f"flow_{name}-{form}"))
        pack(Path(scratch), "flow.tar.xz")


if __name__ == "__main__":
    main()
