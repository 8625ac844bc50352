"""Record the models of `_keras_tutorials` with tf_keras and Keras 3."""

from _keras_versions import record_models

if __name__ == "__main__":
    record_models(
        "keras_tutorials_tf2.tar.xz",
        [
            (None, "tf_keras", "tf2", ".h5"),
            (None, "keras", "3.16", ".keras"),
            ("3.6.0", "keras", "3.6.0", ".keras", "called_by_names", "base_in_evaluation"),
        ],
        "_keras_tutorials.py",
    )
