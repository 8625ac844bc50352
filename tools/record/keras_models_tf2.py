"""Record the Keras models of `_keras_cases` with tf_keras, and with four releases of Keras 3."""

from _keras_versions import record_models

if __name__ == "__main__":
    record_models(
        "keras_tf2.tar.xz",
        [
            (None, "tf_keras", "tf2", ".h5", ".keras"),
            *((version, "keras", version, ".keras") for version in ("3.3.3", "3.6.0", "3.10.0")),
            (None, "keras", "3.16", ".keras", ".h5"),
        ],
    )
