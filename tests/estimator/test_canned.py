"""The canned estimators on the engine: sparse updates, ranks, TFRecords and AdaNet."""

import numpy as np
import onnxruntime
import pytest
import torch

import torchport
from tests.helpers.weights import assert_same_weights
from torchport import adanet, data, estimator
from torchport import feature_column as fc
from torchport.runtime import StepCallback
from torchport_compat.errors import ConfigError

X = fc.numeric_column("x")
TAGS = fc.categorical_column_with_hash_bucket("tags", 1000)
DEEP = [X, fc.embedding_column(TAGS, 2)]
FEATURES = {"x": np.linspace(-1, 1, 24), "tags": [[f"t{n % 5}"] * (n % 3) for n in range(24)]}
LABELS = (np.arange(24) % 5 > 1).astype(int)


def batches(size=8, labels=LABELS):
    return torchport.array_input_fn(FEATURES, labels, size)


def dnn(**options):
    torch.manual_seed(0)
    return estimator.DNNClassifier([4], DEEP, **options)


def combined(**options):
    torch.manual_seed(0)
    return estimator.DNNLinearCombinedClassifier(None, [TAGS], "Ftrl", DEEP, "Adam", [4], **options)


def test_an_embedding_takes_sparse_gradients_and_only_its_used_rows_change():
    made, layouts = dnn(optimizer="Ftrl"), []  # whose dense rule would zero every other row
    table = made.module.model.dnn.input_layer.tags_embedding.weight
    before = table.detach().clone()
    table.register_hook(lambda gradient: layouts.append(gradient.layout))
    made.train(batches(), steps=3)
    assert layouts == [torch.sparse_coo] * 3
    assert (table != before).any(1).sum() == 6  # five tags, and row 0 for the empty examples


@pytest.mark.parametrize("optimizer", ["Ftrl", "RMSProp"])
def test_dense_gradients_as_on_xla_keep_the_sparse_rule(optimizer):
    sparse, dense = (dnn(optimizer=optimizer, activation_fn="tanh") for _ in range(2))
    dense.module.model.dnn.input_layer.tags_embedding.sparse = False
    features = {**FEATURES, "tags": [f"t{n // 4}" for n in range(24)]}
    for made in (sparse, dense):
        made.train(torchport.array_input_fn(features, LABELS, 8), steps=5)
    assert_same_weights(dense.module, sparse.module, atol=1e-6)


def test_torchs_own_optimizers_get_dense_gradients():
    made = dnn(optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.1))
    assert made.train(batches(), steps=60).evaluate(batches())["accuracy"] > 0.8


@pytest.mark.parametrize("reduction", ["sum", "sum_over_batch_size"])
@pytest.mark.parametrize("config", [{"devices": 2}, {"accumulate_grad_batches": 2}])
def test_ranks_and_accumulation_equal_the_joined_batch(config, reduction):
    options = {"optimizer": "RMSProp", "loss_reduction": reduction}
    joined = dnn(**options).train(batches(8), steps=4)
    split = dnn(config=config, **options).train(batches(4), steps=4)
    assert_same_weights(split.module, joined.module, atol=1e-5)


@pytest.mark.parametrize(("row", "labels"), [(list, list), (np.array, np.array)])
def test_batches_of_lists_are_weighted_by_their_examples(row, labels):
    def trained(*parts):
        options = {"loss_reduction": "mean", "config": {"accumulate_grad_batches": len(parts)}}
        tags = [row(each) for each in FEATURES["tags"]]
        given = [({"tags": tags[part]}, labels(LABELS[part].tolist())) for part in parts]
        return estimator.LinearClassifier([TAGS], **options).train(given, steps=1).module

    assert_same_weights(trained(slice(20), slice(20, 24)), trained(slice(24)), atol=1e-6)


def test_rows_of_different_lengths_may_be_arrays():
    features = {**FEATURES, "tags": list(map(np.array, FEATURES["tags"]))}
    given = torchport.array_input_fn(features, LABELS, 8)
    assert_same_weights(*(dnn().train(each, steps=3).module for each in (given, batches())))


@pytest.fixture
def records(tmp_path):
    rows = zip(*FEATURES.values(), LABELS, strict=True)
    examples = [data.serialize_example({"x": x, "tags": tags, "y": y}) for x, tags, y in rows]
    data.write_tfrecords(tmp_path / "train", examples)
    spec = {**fc.make_parse_example_spec(DEEP), "y": data.FixedLenFeature([], "int64")}
    return data.tfrecord_input_fn(tmp_path / "train", spec, "y", 8)


def test_records_train_as_the_same_arrays_do(records):
    assert_same_weights(*(combined().train(each, steps=5).module for each in (records, batches())))


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({}, LABELS * 2, "labels from 0 to 1"),
        ({}, np.array(["no", "yes"])[LABELS], "give the classifier a label_vocabulary"),
        ({"label_vocabulary": ["no", "Yes"]}, np.array(["no", "yes"])[LABELS], "b'yes' is not in"),
        ({"label_vocabulary": ["a", "b", "c"]}, LABELS, "must be 2 different strings"),
        ({"weight_column": "w"}, LABELS, "'w' is not among"),
        ({"loss_reduction": "none"}, LABELS, "loss_reduction"),
        ({"optimizer": "Adagard"}, LABELS, "Did you mean"),
        ({}, None, r"pair \(features, labels\)"),
    ],
)
def test_faults_are_named(options, labels, message):
    with pytest.raises(ConfigError, match=message):
        dnn(**options).train(batches(labels=labels), steps=1)


def search(pool, folder=None, steps=4):
    torch.manual_seed(0)
    return adanet.AutoEnsembleEstimator(adanet.BinaryClassHead(), pool, steps, model_dir=folder)


def test_a_candidate_trains_as_it_does_alone():
    class Keep(StepCallback):
        def on_step_end(self, trainer, module, step):
            (self.member,) = module.subnetworks.values()

    keep = Keep()
    search([combined()], steps=9).train(batches(), max_steps=5, hooks=[keep])
    alone = combined().train(batches(), steps=5).module.model
    assert_same_weights(keep.member.module.network, alone, atol=1e-5)


def test_a_search_over_candidates_resumes_on_records_and_exports(records, tmp_path):
    def train(folder, steps):
        pool = [estimator.LinearClassifier([TAGS, X]), dnn(), combined()]
        return search(pool, folder).train(records, max_steps=steps)

    train(tmp_path / "run", 6)
    resumed, whole = train(tmp_path / "run", 10), train(None, 10)
    assert resumed.evaluate(records) == whole.evaluate(records)

    columns, features = [TAGS, *DEEP], next(iter(records))[0]
    inputs = fc.encode_features(features, columns)
    report = resumed.export(tmp_path / "model.onnx", (inputs,))
    session = onnxruntime.InferenceSession(report.path)
    (logits,) = session.run(["logits"], {name: inputs[name] for name in report.inputs})
    predicted = next(resumed.predict(records, yield_single_examples=False))
    np.testing.assert_allclose(logits, predicted["logits"], atol=1e-5)
