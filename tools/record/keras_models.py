"""Record the Keras models of `_keras_cases` with Keras 2.0 and 2.2, and with TensorFlow 1.15's."""

from _keras_versions import record_models

if __name__ == "__main__":
    record_models(
        "keras.tar.xz",
        [
            ("2.0.5", "keras", "2.0.5", ".h5"),
            ("2.2.4", "keras", "2.2.4", ".h5"),
            (None, "tf.keras", "tf1", ".h5"),
        ],
    )
