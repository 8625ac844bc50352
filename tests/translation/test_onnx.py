"""Translations in ONNX Runtime, against TensorFlow's outputs at two sizes."""

import pytest

from tests.helpers.archives import unpacked
from tests.helpers.translations import MODELS, compare_export

# One for each way to loop or branch. tools/check_exports.py takes every model.
NAMES = """cond-nested dilated map-fn-nested rnn-attention-decoder rnn-bidirectional rnn-crf
    scan while-with-cond""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NAMES)
def test_a_translation_exports_with_its_free_sizes(name, tmp_path):
    compare_export(unpacked(MODELS) / name, tmp_path)
