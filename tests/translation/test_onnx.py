"""Translations in ONNX Runtime, against TensorFlow's outputs at two sizes."""

import pytest

from tests.helpers.archives import unpacked
from tests.helpers.translations import MODELS, OPS, compare_case_export, compare_export

# One for each way to loop or branch. tools/check_exports.py takes every model.
NAMES = """cond-nested dilated map-fn-nested rnn-attention-decoder rnn-bidirectional rnn-crf
    scan while-with-cond""".split()  # noqa: SIM905
# One for each function that is exported in another spelling.
CASES = """Any-3 BlockLSTM-1 Conj-0 Cumprod-1 CumulativeLogsumexp-2 DepthToSpace-0 Digamma-0
    GatherTree-1 IRFFT-0 LeftShift-1 Lgamma-0 LinSpace-2 LowerBound-0 MatrixSetDiag-0 Mfcc-1
    MatrixBandPart-5 Maximum-13 MirrorPad-6 Sum-10
    NonMaxSuppressionV4-0 Range-1 RightShift-0 Roll-1 Round-1 Sign-1 Split-0 SplitV-2
    TruncatedNormal-0 UniqueWithCounts-0 UnravelIndex-1""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", NAMES)
def test_a_translation_exports_with_its_free_sizes(name, tmp_path):
    compare_export(unpacked(MODELS) / name, tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The outputs .* are random")
@pytest.mark.parametrize("name", CASES)
def test_an_op_exports_with_tensorflows_outputs(name, tmp_path):
    compare_case_export(unpacked(OPS) / name, tmp_path)


@pytest.mark.parametrize("name", ["FloorDiv-4-free", "RFFT-1-free"])
def test_an_op_on_free_sizes_exports(name, tmp_path):
    """A quotient of sizes may be negative, and `tf.signal.stft` holds its sizes in tensors."""
    compare_case_export(unpacked("translation/ops_varied.tar.xz") / name, tmp_path)


@pytest.mark.parametrize("name", ["Bitcast-0", "MatrixInverse-0"])
def test_an_op_that_onnx_lacks_exports_as_an_algorithm(name, tmp_path):
    """tests/export/test_algorithms.py has every algorithm, and tools/check_exports.py every op."""
    compare_case_export(unpacked("translation/ops_hard.tar.xz") / name, tmp_path)


@pytest.mark.slow
def test_suppression_by_class_exports_with_a_free_batch(tmp_path):
    case = unpacked("translation/ops_tf2.tar.xz") / "CombinedNonMaxSuppression-0"
    compare_case_export(case, tmp_path)


@pytest.mark.slow
def test_a_beam_search_exports(tmp_path):
    compare_export(unpacked(MODELS) / "rnn-beam-search", tmp_path)


@pytest.mark.slow
def test_a_stateful_speech_model_exports_with_its_states(shared, tmp_path):
    compare_export(shared / "graphs/dtln", tmp_path)
