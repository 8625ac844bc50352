"""Record some of the models of `_keras_tutorials` with Keras 2.2."""

from _keras_versions import record_models

CASES = "seq2seq", "transfer", "fine_tuning", "used_before", "slashes", "lambda_first"

if __name__ == "__main__":
    record_models(
        "keras_tutorials.tar.xz",
        [("2.2.4", "keras", "2.2.4", ".h5", *CASES)],
        "_keras_tutorials.py",
    )
