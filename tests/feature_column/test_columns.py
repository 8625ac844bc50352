"""Feature columns against TensorFlow's recorded outputs, and the forms and faults of features."""

import json

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.canned import FEATURES, LIBRARY, Recordings
from tools.record import _canned_cases as cases
from torchport import data
from torchport import feature_column as fc
from torchport.data.batches import to_tensors
from torchport_compat.errors import ConfigError, TorchportError, TorchportWarning

WORDS = fc.categorical_column_with_vocabulary_list("x", ["a", "b"])
IDS = fc.categorical_column_with_identity("x", 3)
HASHED = fc.categorical_column_with_hash_bucket("x", 5)


@pytest.fixture(scope="module")
def recorded(fixtures, tmp_path_factory):
    return Recordings(fixtures, tmp_path_factory.mktemp("columns"))


def counts(column, value, **others):
    return fc.DenseFeatures([fc.indicator_column(column)])({"x": value, **others}).tolist()


def test_every_layer_gives_tensorflows_output_from_raw_and_encoded_features(recorded):
    expected = np.load(recorded.folder / "columns.npz")
    layers = cases.make_dense_layers(LIBRARY, recorded.columns)
    assert layers.keys() == set(expected)
    for name, columns in layers.items():
        layer = fc.DenseFeatures(columns)
        if layer.tables():
            torchport.load_tf_checkpoint(layer, recorded.folder / "tables", scope=name)
        encoded = to_tensors(fc.encode_features(FEATURES, columns))
        for features in (FEATURES, to_tensors(FEATURES), encoded):
            np.testing.assert_allclose(
                layer(features).detach(), expected[name], atol=1e-6, err_msg=name
            )


def test_names_and_parsing_specs_are_tensorflows(recorded):
    for name, expected in json.loads((recorded.folder / "specs.json").read_text()).items():
        column = recorded.columns[name]
        spec = {
            key: [type(f).__name__, f.dtype, list(f.shape) if hasattr(f, "shape") else None]
            for key, f in fc.make_parse_example_spec([column]).items()
        }
        assert {"name": column.name, "spec": spec} == expected


def test_columns_parse_their_own_records():
    columns = [fc.numeric_column("n", 2, default_value=5), fc.indicator_column(WORDS)]
    records = [data.serialize_example(each) for each in ({"n": [1.0, 2.0]}, {"x": ["b", "b"]})]
    parsed = data.parse_example(records, fc.make_parse_example_spec(columns))
    assert fc.DenseFeatures(columns)(parsed).tolist() == [[1, 2, 0, 0], [5, 5, 0, 2]]


@pytest.mark.parametrize(
    "value",
    [
        ["b", ""],
        ("b", "other"),
        np.array(["b", ""]),
        np.array([[b"b"], [b""]]),
        [[b"b"], []],
        [np.array(["b"]), np.array([], str)],
        data.Ragged(torch.tensor([1, 0]), np.array([b"b"], object)),
    ],
)
def test_strings_may_come_in_any_form(value):
    assert counts(WORDS, value) == [[0, 1], [0, 0]]


@pytest.mark.parametrize(
    "value",
    [
        [2, -1],
        np.array([2, -1], np.int32),
        torch.tensor([[-1, 2], [-1, -1]], dtype=torch.int8),
        torch.tensor([[0, 2], [0, 0]]).to_sparse(),
        [[2], []],
    ],
)
def test_integers_may_come_in_any_form(value):
    assert counts(IDS, value) == [[0, 0, 1], [0, 0, 0]]


def test_a_batch_with_no_values_gives_zeros():
    for column in (WORDS, IDS, HASHED, fc.crossed_column(["x", "x"], 4)):
        assert not fc.DenseFeatures([fc.embedding_column(column, 2)])({"x": [[], []]}).any()


def test_array_input_fn_keeps_lists_of_lists():
    features = {"x": [["a"], [], ["b", "b"]], "n": [[1], [2], [3]]}
    _, last = torchport.array_input_fn(features, batch_size=2)
    assert counts(WORDS, last["x"]) == [[0, 2]]
    assert last["n"].tolist() == [[3]]


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
@pytest.mark.parametrize(("empty", "rows"), [(False, [1, 2]), (True, [0, 1, 2])])
def test_wide_padding_changes_neither_the_vectors_nor_the_rows_touched(combiner, empty, rows):
    layer = fc.DenseFeatures([fc.embedding_column(IDS, 2, combiner)], sparse=True)
    ids = torch.tensor([[-1, 2, 1], [-1, -1, -1 if empty else 1]])
    results = []
    for padding in (0, 40):
        output = layer({"x": torch.nn.functional.pad(ids, (padding, 0), value=-1)})
        (gradient,) = torch.autograd.grad(output.square().sum(), layer.x_embedding.weight)
        assert gradient.coalesce().indices().tolist() == [rows]
        results.append((output, gradient.to_dense()))
    torch.testing.assert_close(*results)


def test_an_embedding_starts_from_a_checkpoint(recorded):
    name = "sum/input_layer/slots_embedding/embedding_weights"
    source = {"ckpt_to_load_from": recorded.folder / "tables", "tensor_name_in_ckpt": name}
    column = fc.embedding_column(recorded.columns["slots"], 3, "sum", max_norm=0.7, **source)
    expected = np.load(recorded.folder / "columns.npz")["sum"][:, -3:]
    np.testing.assert_allclose(fc.DenseFeatures([column])(FEATURES).detach(), expected, atol=1e-6)


def test_vocabulary_files_as_people_save_them(tmp_path):
    def column(contents, **options):
        (tmp_path / "v [1].txt").write_bytes(contents)
        return fc.categorical_column_with_vocabulary_file("x", tmp_path / "v [1].txt", **options)

    assert counts(column(b"a\r\n b\r\n\r\n"), [["a", " b", "b"]]) == [[1, 1]]
    with pytest.warns(TorchportWarning, match="byte order mark"):
        assert counts(column("a\nb".encode("utf-8-sig")), [["a", "b"]]) == [[0, 1]]
    for contents, options, message in [
        (b"a\n\nb", {}, "Line 2"),
        (b"a\na", {}, "more than once"),
        (b"a", {"vocabulary_size": 2}, "needs at least 2"),
        (b"a", {"dtype": "int64"}, "must hold integers"),
        ("a".encode("utf-16"), {}, "UTF-16"),
    ]:
        with pytest.raises(ConfigError, match=message):
            column(contents, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: counts(IDS, torch.tensor([3])), "holds 3, but its ids run from 0 to 2"),
        (lambda: counts(IDS, [[-1]]), "holds -1"),
        (lambda: counts(IDS, torch.tensor([1.0])), "takes int64, but the feature holds float32"),
        (lambda: counts(HASHED, [1]), "takes string, but the feature holds int64"),
        (lambda: counts(HASHED, ["a", float("nan")]), "float and str"),
        (lambda: counts(HASHED, [["a"], "b"]), "mixes lists"),
        (
            lambda: counts(fc.weighted_categorical_column(WORDS, "w"), ["a"], w=[[1, 2]]),
            "one weight",
        ),
        (lambda: fc.DenseFeatures([fc.numeric_column("age")])({"ages": [1]}), "Did you mean"),
        (lambda: fc.DenseFeatures([fc.numeric_column("x")])({"x": [[1, 2]]}), "has the shape"),
        (lambda: fc.DenseFeatures([fc.numeric_column("x")])({"x": ["1"]}), "categorical column"),
        (lambda: fc.DenseFeatures([WORDS]), "Wrap it in embedding_column"),
        (lambda: fc.DenseFeatures([fc.numeric_column("x")] * 2), "Two of"),
        (lambda: fc.bucketized_column(fc.numeric_column("x"), [1, 1]), "rising"),
        (lambda: fc.crossed_column([HASHED, "y"], 9), "cannot be crossed"),
        (lambda: fc.shared_embedding_columns([WORDS, fc.crossed_column(["y", "z"], 9)], 2), "same"),
        (lambda: fc.make_parse_example_spec([WORDS, IDS]), "both as"),
    ],
)
def test_faults_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_strings_never_become_constants_of_an_exported_model(tmp_path):
    layer = fc.DenseFeatures([fc.numeric_column("n"), fc.indicator_column(WORDS)])
    with pytest.raises(TorchportError, match="encode_features"):
        torchport.export_onnx(layer, tmp_path / "m.onnx", ({"n": torch.ones(2), "x": ["a", "b"]},))
