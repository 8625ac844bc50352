"""Record `fit` of a Keras model with two inputs and three outputs, one of them without a loss."""

import json
from pathlib import Path

import numpy as np
import tf_keras as keras

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures/models/keras_fit"
TRAINING, VALIDATION = slice(0, 70), slice(70, 111)


def make_model():
    pixels, ink = keras.Input((64,)), keras.Input((1,))
    regularizer = keras.regularizers.L2(1e-3)
    body = keras.layers.Dense(12, "relu", kernel_regularizer=regularizer, name="body")
    hidden = body(keras.layers.concatenate([pixels, ink]))
    # Scaled so that some first predictions are too wrong for a clipped probability.
    digit = keras.layers.Softmax(name="output_1")(20 * keras.layers.Dense(10, name="digit")(hidden))
    features = keras.layers.Activation("linear", name="output_2")(hidden)
    odd = keras.layers.Dense(1, name="odd")(hidden)
    odd = keras.layers.Activation("sigmoid", name="output_3")(odd)
    return keras.Model([pixels, ink], [digit, features, odd])


def load(part):
    digits = np.load(ROOT / "torchport/demo/data/digits.npz")
    pixels = digits["images"][part].reshape(-1, 64).astype(np.float32) / 16
    labels = digits["labels"][part].astype(np.int64)
    return [pixels, pixels.mean(1, keepdims=True)], {"output_1": labels, "output_3": labels % 2}


if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    model = make_model()
    FIXTURES.mkdir(parents=True, exist_ok=True)
    np.savez(FIXTURES / "start.npz", **{each.name[:-2]: each.numpy() for each in model.weights})
    model.compile(
        keras.optimizers.legacy.Adam(0.01, epsilon=1e-8),  # TensorFlow 1's epsilon
        loss={"output_1": "sparse_categorical_crossentropy", "output_3": "binary_crossentropy"},
        loss_weights={"output_3": 0.25},
        metrics={"output_1": ["acc"], "output_3": ["acc", "mse", keras.metrics.Recall()]},
    )
    history = model.fit(
        *load(TRAINING),
        batch_size=16,
        epochs=4,
        shuffle=False,
        validation_data=load(VALIDATION),
        verbose=0,
    )
    predictions = model.predict(load(VALIDATION)[0], verbose=0)
    np.savez(FIXTURES / "predictions.npz", *predictions)
    (FIXTURES / "history.json").write_text(json.dumps(history.history, indent=1) + "\n")
