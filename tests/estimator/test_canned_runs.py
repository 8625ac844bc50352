"""The canned estimators on model directories that TensorFlow wrote."""

import numpy as np
import onnxruntime
import pytest

from tests.helpers.canned import FEATURES, HELD_OUT, NAMES, Recordings, check_follows_tensorflow
from tools.record import _canned_cases as cases
from torchport import feature_column as fc
from torchport_compat.errors import ConfigError, TorchportWarning


@pytest.fixture(scope="module")
def runs(fixtures, tmp_path_factory):
    return Recordings(fixtures, tmp_path_factory.mktemp("canned"))


@pytest.mark.parametrize("name", NAMES)
def test_metrics_predictions_and_the_next_losses_are_tensorflows(runs, name, tmp_path):
    check_follows_tensorflow(runs, name, runs.estimator(name, runs.copy(name, tmp_path)))


def test_other_columns_or_sizes_are_refused_by_name(runs, tmp_path):
    folder, input_fn = (
        runs.copy("dnn_classifier", tmp_path),
        runs.input_fn("dnn_classifier", HELD_OUT),
    )
    columns = runs.estimators["dnn_classifier"][1]["feature_columns"]
    renamed = [*columns[:-2], fc.embedding_column(runs.columns["bought"], 3), columns[-1]]
    with pytest.raises(ConfigError, match=r"(?s)bought_embedding.* is not there.*seen_embedding"):
        runs.estimator("dnn_classifier", folder, feature_columns=renamed).evaluate(input_fn)
    with pytest.raises(ConfigError, match=r"hiddenlayer_1/kernel needs \[6, 5\], and has \[6, 6\]"):
        runs.estimator("dnn_classifier", folder, hidden_units=[6, 5]).evaluate(input_fn)


def test_a_run_of_tensorflow_2_is_not_summed_without_a_warning(runs, tmp_path):
    summed = runs.estimator("linear_v2", runs.copy("linear_v2", tmp_path), loss_reduction="sum")
    with pytest.warns(TorchportWarning, match="sum_over_batch_size"):
        summed.evaluate(runs.input_fn("linear_v2", HELD_OUT))


def test_a_warm_start_takes_the_weights_that_fit_and_not_the_step(runs, tmp_path):
    name, source = "dnn_regressor", runs.copy("dnn_regressor", tmp_path)
    trained = runs.estimator(name, source)
    started = runs.estimator(name, tmp_path / "new", warm_start_from=source, label_dimension=2)
    next(trained.predict(runs.input_fn(name, HELD_OUT)))
    with pytest.warns(TorchportWarning, match="dnn.logits.weight"):
        next(started.predict(runs.input_fn(name, HELD_OUT)))
    assert started.module.global_step == 0
    theirs, ours = (each.module.model.dnn.hidden[0].dense.weight for each in (trained, started))
    assert theirs.equal(ours)


@pytest.mark.parametrize("name", ["combined_classifier", "linear_regressor"])
def test_onnx_serves_tensorflows_predictions_from_encoded_features(runs, name, tmp_path):
    estimator = runs.estimator(name, runs.copy(name, tmp_path))
    with pytest.warns(TorchportWarning, match="hashed and looked up outside"):
        report = estimator.export(tmp_path / "model.onnx", runs.input_fn(name, range(1)))
    assert "encode_features" in str(report)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    features = cases.take(FEATURES, slice(HELD_OUT.start, None))
    served = session.run(None, fc.encode_features(features, estimator.feature_columns))
    for key, values in zip(report.outputs, served, strict=True):
        np.testing.assert_allclose(values, runs.expected(name)["predictions"][key], atol=1e-5)
