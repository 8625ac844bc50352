"""Record Keras models whose files mislead about order, layout or training, with TensorFlow 2."""

import tempfile
from pathlib import Path

import keras as keras3
import numpy as np
import tf_keras
from _archive import pack


def mixed(keras):
    """Long enough for HDF5 to reuse freed space, so that addresses leave the order of writing."""
    layers = keras.layers
    others = [layers.BatchNormalization, layers.LayerNormalization, lambda: layers.Dropout(0.5)]
    stack = [x for i in range(45) for x in (layers.Dense(4, "tanh"), others[i % 3]())]
    return keras.Sequential([keras.Input([4]), *stack])


def attributes(keras):
    class Backwards(keras.Model):
        def __init__(self):
            super().__init__()
            self.zeta, self.beta, self.alpha = (keras.layers.Dense(4, "tanh") for _ in range(3))

        def call(self, x):
            return self.alpha(self.beta(self.zeta(x)))

    return Backwards()


def nested(keras):
    dense = keras.layers.Dense
    frozen = dense(4, "tanh", trainable=False)
    base = keras.Sequential([keras.Input([4]), frozen, dense(4, "tanh")])
    return keras.Sequential([keras.Input([4]), base, dense(4, "tanh")])


def flattened(move):
    def build(keras):
        layers, inputs = keras.layers, keras.Input([4, 3, 2])
        x = move(layers)(layers.Conv2D(5, 1)(inputs))
        return keras.Model(inputs, layers.Dense(4)(layers.Flatten()(x)))

    return build


def trained(make_optimizer, **dense):
    def build(keras):
        layers = [keras.layers.Dense(4, "tanh", **dense) for _ in range(3)]
        model = keras.Sequential([keras.Input([4]), *layers])
        optimizers = keras.optimizers if keras is keras3 else keras.optimizers.legacy
        model.compile(make_optimizer(optimizers), "mse", run_eagerly=True)
        return model

    return build


FILES = {"h5": "model.h5", "keras": "model.keras", "weights": "model.weights.h5"}
MODELS = {
    "mixed": (mixed, "3-keras 3-weights"),
    "attributes": (attributes, "3-keras 3-weights"),
    "nested": (nested, "2-h5 2-weights 2-keras 3-h5 3-keras 3-weights"),
    "permuted": (flattened(lambda layers: layers.Permute([3, 1, 2])), "2-h5 3-keras"),
    "between": (flattened(lambda layers: layers.Permute([1, 3, 2])), "3-keras"),
    "momentum": (trained(lambda o: o.SGD(0.05, momentum=0.9)), "2-h5 3-keras"),
    "nesterov": (trained(lambda o: o.SGD(0.05, momentum=0.9, nesterov=True)), "2-h5 3-keras"),
    "adam": (trained(lambda o: o.Adam(0.02, epsilon=1e-4)), "2-h5 3-keras 3-weights"),
    "clipped": (
        trained(lambda o: o.SGD(0.05, clipnorm=0.5), kernel_regularizer="l2"),
        "2-h5 3-keras",
    ),
}


def record(build, version, form, folder):
    keras = {"2": tf_keras, "3": keras3}[version]
    keras.backend.clear_session()
    random, model = np.random.RandomState(0), build(keras)
    shape = [4] if build is attributes else model.input_shape[1:]
    x, y = (random.randn(8, *size).astype(np.float32) for size in (shape, [4]))
    model(x)
    model.set_weights(
        [
            0.3 + 0.4 * random.rand(*w.shape) if w.ndim == 1 else 0.4 * random.randn(*w.shape)
            for w in model.get_weights()
        ]
    )
    is_trained = getattr(model, "optimizer", None) is not None
    for _ in range(5 * is_trained):
        model.train_on_batch(x, y)
    folder.mkdir()
    (model.save_weights if form == "weights" else model.save)(str(folder / FILES[form]))
    arrays = {"x": x, "y": y, "outputs": model(x).numpy()}
    if is_trained:
        arrays["losses"] = model.fit(x, y, epochs=10, verbose=0).history["loss"]
    np.savez(folder / "io.npz", **arrays)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name, (build, forms) in MODELS.items():
            for form in forms.split():
                record(build, *form.split("-"), Path(scratch, f"{name}-{form}"))
        pack(Path(scratch), "keras.tar.xz")


if __name__ == "__main__":
    main()
