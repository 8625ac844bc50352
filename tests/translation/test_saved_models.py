"""TensorFlow 2 SavedModels, which tools/record/saved_models_tf2.py recorded."""

import shutil
import warnings

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.archives import folders_in, unpacked
from tests.helpers.translations import (
    assert_map_loads,
    assert_recorded_outputs,
    assert_translates,
    compare_export,
    imported,
    translate_model,
)
from torchport import nn
from torchport.cli import main
from torchport.translation.saved_model import flatten
from torchport_compat.errors import CheckpointError, ConfigError, TorchportError, TorchportWarning
from torchport_compat.graph import read_graph

SAVED = "translation/saved_models.tar.xz"
APART = ("keras2-dropouts", "module-rounding", "module-sampling")
REFUSED = ("module-table", "module-words")
QUICK = ("keras2-convnet", "keras3-stateful")


def cases(names):
    """Keras's larger graphs take a second or more each."""
    return [
        name if name in QUICK or "module" in name else pytest.param(name, marks=pytest.mark.slow)
        for name in names
    ]


@pytest.fixture(scope="module")
def saved():
    return unpacked(SAVED)


def network(source, **options):
    return torchport.load_tf_model(source / "model", check=False, **options)


def recorded(source):
    return {key: torch.tensor(array) for key, array in np.load(source / "io.npz").items()}


@pytest.mark.parametrize("name", cases(x for x in folders_in(SAVED) if x not in APART + REFUSED))
def test_a_saved_model_gives_tensorflows_outputs_and_its_map_loads(saved, name, tmp_path):
    report = assert_translates(saved / name, tmp_path)
    text = (tmp_path / "model.py").read_text()
    assert "partitioned" not in text.lower()
    if name.endswith("masked"):
        assert text.count("nn.Bidirectional(") == 2
    if name.startswith("keras") and name != "keras2-video":  # all is in layers, but for states
        assert "Parameter" not in text
        assert "unbind" not in text
        assert text.count("\n") < 70
    if report.weights:
        assert_map_loads(tmp_path, saved / name / "model")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["keras2-masked", "keras3-transformer", "module-lists", "module-scans"]
)
def test_a_saved_model_exports_with_its_free_sizes(saved, name, tmp_path):
    compare_export(saved / name, tmp_path)


def test_members_are_named_after_attributes_and_train_as_they_did(saved):
    net = network(saved / "module-nested")
    trained = {name.rpartition(".")[0] for name, x in net.named_parameters() if x.requires_grad}
    assert trained == {"head", *(f"blocks.{n}.{x}" for n in "012" for x in ("expand", "project"))}
    assert "scale" in dict(net.named_buffers())


@pytest.mark.parametrize("name", cases(["keras2-convnet", "keras3-convnet"]))
def test_frozen_layers_stay_as_they_are_in_training(saved, name):
    net = network(saved / name).train()
    frozen = {key for key, x in net.named_parameters() if not x.requires_grad}
    assert frozen == {"stem.weight", "stem.bias", "stem_norm.weight", "stem_norm.bias"}
    before = net.stem_norm.running_mean.clone(), net.block0_norm.running_mean.clone()
    net(recorded(saved / name)["a_in_0"])
    assert torch.equal(net.stem_norm.running_mean, before[0])
    assert not torch.equal(net.block0_norm.running_mean, before[1])


@pytest.mark.parametrize(
    ("name", "has_metadata"),
    [("keras2-convnet", True), ("keras2-convnet", False), ("keras2-video", True)],
)
def test_batch_norms_train_as_in_keras(saved, name, has_metadata, tmp_path):
    source = shutil.copytree(saved / name, tmp_path / "copy")
    if not has_metadata:  # the traces then give the momenta
        (source / "model/keras_metadata.pb").unlink()
    net, arrays = network(source), recorded(source)
    assert "layer" not in str(list(net.state_dict()))  # as in the key layer_with_weights-0
    torch.testing.assert_close(net.train()(arrays["a_in_0"]), arrays["training"], rtol=0, atol=1e-4)
    torch.testing.assert_close(net.eval()(arrays["b_in_0"]), arrays["trained"], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_dropouts_are_put_back_and_other_noise_is_reported(saved, tmp_path):
    with pytest.warns(TorchportWarning, match=r"random numbers in gaussian_noise\. "):
        report = translate_model(saved / "keras2-dropouts", tmp_path)
    net = imported(tmp_path / "model.py").load()
    assert report.check.passed
    assert_recorded_outputs(net, saved / "keras2-dropouts", report)
    # That of 0.5 lies in a model that is called with training=False.
    assert [x.p for x in net.modules() if isinstance(x, torch.nn.Dropout)] == [0.25, 0.75]
    assert (net.gru.dropout, net.gru.recurrent_dropout) == (0, 0.375)
    dropped = []
    net.lstm_dropout.register_forward_pre_hook(lambda _, given: dropped.append(given[0] == 0))
    net.train()(torch.randn(500, 6, 3))
    assert torch.equal(dropped[0].any(dim=1), dropped[0].all(dim=1))  # whole channels
    assert dropped[0].float().mean() == pytest.approx(0.125, abs=0.03)


def test_a_custom_gradient_is_reported_but_not_that_of_silu(saved, tmp_path):
    with pytest.warns(TorchportWarning, match=r"gives rounded/\w+ a custom gradient"):
        report = translate_model(saved / "module-rounding", tmp_path)
    net = imported(tmp_path / "model.py").load()
    assert_recorded_outputs(net, saved / "module-rounding", report)


def test_a_signature_that_draws_does_so_in_evaluation_too(saved):
    net, x = network(saved / "module-sampling"), torch.ones(2000, 4)
    (normal, uniform, dropped), again = net(x), net(x)
    assert not net.state_dict()
    assert not any(map(torch.equal, (normal, uniform, dropped), again))
    found = [normal.mean(), normal.std(), uniform.mean(), (dropped == 0).float().mean()]
    assert found == pytest.approx([1, 1, 0.5, 0.25], abs=0.04)


@pytest.mark.parametrize("name", REFUSED)
def test_tables_are_refused_and_the_rest_translates(saved, name, tmp_path):
    with pytest.raises(TorchportError, match=r"holds strings|LookupTableFindV2") as raised:
        torchport.translate(saved / name / "model", tmp_path / "port")
    assert "--input" in str(raised.value)
    assert not (tmp_path / "port").exists()
    net = network(saved / name, inputs=["None_Lookup/LookupTableFindV2"])
    assert torch.equal(net(torch.tensor([2, 0])), net.embedding.weight[[2, 0]])


def test_any_tensor_inside_the_functions_can_be_named(saved):
    source = saved / "keras2-convnet"
    x, whole = recorded(source)["a_in_0"], network(source)
    hidden = network(source, outputs=["head/BiasAdd"])(x)
    torch.testing.assert_close(whole.classes(whole.head_norm(hidden)), whole(x))
    torch.testing.assert_close(network(source, inputs=["head/BiasAdd"])(hidden), whole(x))


def test_a_part_of_a_stateful_model_keeps_only_its_own_state(saved):
    source = saved / "module-stateful"
    net, arrays = network(source, outputs=["output_3"]), recorded(source)
    assert "history" not in net.state_dict()
    assert [net(arrays[f"{x}_in_0"]) for x in "ab"] == [arrays[f"{x}_out_3"] for x in "ab"]


def test_a_function_is_chosen_by_its_attributes(saved):
    source, x = saved / "module-nested", torch.randn(3, 4)
    block = network(source, signature="block_1.__call__")
    torch.testing.assert_close(block(x), network(source).blocks[1](x))
    with pytest.raises(
        ConfigError, match=r"no signature 'head'.*'serving_default', 'head.__call__'"
    ):
        network(source, signature="head")


def test_damaged_metadata_is_a_clear_error(saved, tmp_path):
    source = shutil.copytree(saved / "keras2-convnet", tmp_path / "copy")
    file = source / "model/keras_metadata.pb"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match=r"keras_metadata\.pb"):
        network(source)


def test_a_malformed_function_is_a_clear_error(saved):
    graph = read_graph(saved / "keras2-video/model")
    for nodes in (function.nodes for function in graph.functions.values()):
        nodes |= {name: x._replace(op="AssignSub") for name, x in nodes.items() if "Read" in x.op}
    with graph.checkpoint, pytest.raises(CheckpointError, match="functions is malformed"):
        flatten(graph)


def test_inspect_lists_signatures_and_layers(saved, capsys):
    main(["inspect", "--graph", str(saved / "keras2-convnet/model")])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "x float32 [?, 8, 8, 3]" in lines
    assert "head MatMul, BiasAdd kernel [16, 5], bias [5]" in lines


class Port(torch.nn.Module):
    """module-unsigned, as its author would write it."""

    def __init__(self, sign=1):
        super().__init__()
        self.dense, self.sign = nn.Dense(4, 3), sign

    def forward(self, x, shift):
        y = self.dense(x + self.sign * shift) + torch.tensor([1.0, 2.0, 3.0])
        return y, y.argmax(dim=1)


def test_verify_needs_no_recording(saved):
    path, ports = saved / "module-unsigned/model", (Port(), Port(-1))
    for port in ports:
        torchport.load_tf_checkpoint(port, path)
    assert [torchport.verify(port, path).passed for port in ports] == [True, False]


@pytest.mark.parametrize("name", cases(["keras2-convnet", "keras3-convnet"]))
def test_a_load_compares_the_module_with_the_translation(saved, name):
    net, x = network(saved / name), recorded(saved / name)["a_in_0"]
    with warnings.catch_warnings(action="error"):
        report = torchport.load_tf_checkpoint(net, saved / name / "model", example_inputs=x)
    assert any("computes the outputs" in note for note in report.notes)
    net.block1_norm.register_forward_pre_hook(lambda _, given: given[0] * 2)
    with pytest.warns(TorchportWarning, match="block1_norm"):
        torchport.load_tf_checkpoint(net, saved / name / "model", example_inputs=x)
