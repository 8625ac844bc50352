"""Keras models as people build them, against what tools/record/keras_tutorials*.py recorded."""

import shutil

import h5py
import numpy as np
import pytest
import torch

import torchport
from tests.helpers.archives import folders_in, unpacked
from tests.helpers.fitting import fit
from tests.helpers.translations import assert_recorded_outputs
from torchport.cli import main
from torchport.translated import import_training
from torchport.translation.keras.version import find_version
from torchport_compat.errors import CheckpointError, TorchportError, TorchportWarning

ARCHIVES = {
    name: archive
    for archive in ("translation/keras_tutorials.tar.xz", "translation/keras_tutorials_tf2.tar.xz")
    for name in folders_in(archive)
}
QUICK = {"shared_layer-tf2.h5", "shared_model-3.16.keras", "transfer-2.2.4.h5"}
LAMBDAS = {"missing_scale": lambda x: x / 2 - 0.5, "missing_sample": lambda a, b: a + 2**b}


def source_of(name):
    return unpacked(ARCHIVES[name]) / name


def opened_copy(name, folder):
    return h5py.File(shutil.copy(source_of(name) / "model.h5", folder), "r+")


def with_text_replaced(name, folder, old, new):
    with opened_copy(name, folder) as file:
        text = file.attrs["model_config"]
        assert old in text
        file.attrs["model_config"] = text.replace(old, new)
    return folder / "model.h5"


def trained_numbers(net):
    return sum(x.numel() for x in net.parameters() if x.requires_grad)


@pytest.mark.filterwarnings("error:.*statistics will drift")  # a frozen norm's do not
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in ARCHIVES]
)
def test_a_model_gives_kerass_outputs_and_goes_on_along_its_curve(name, tmp_path):
    source, has_lambda = source_of(name), name.startswith("lambda")
    file, recorded = next(source.glob("model.*")), np.load(source / "io.npz")
    report = torchport.translate(file, tmp_path, check=False, allow_missing=has_lambda)
    module = import_training(tmp_path).load()
    net = module.get_network()
    net.forward.__globals__.update(LAMBDAS)
    assert_recorded_outputs(net.eval(), source, report)
    assert trained_numbers(net) == recorded["trained"]
    if name == "base_in_evaluation-3.16.keras":
        assert ["kept one call's training=False" in text for text in report.warnings] == [True]
    else:
        assert has_lambda or not report.warnings

    keys = sorted(key for key in recorded if key.startswith(("a_in", "target")))
    batch = tuple(torch.tensor(recorded[key]) for key in keys)
    losses = fit(module.train(), [batch] * 3)
    # Keras 2.2's Adam reads its count of updates before or after raising it, as it happens.
    steps = 1 if "2.2.4" in name else 3
    np.testing.assert_allclose(losses[:steps], recorded["losses"][:steps], rtol=1e-4)


def test_the_name_of_a_wrapper_or_an_inner_model_stands_for_its_whole_output():
    def shape(name, layer, *sizes):
        net = torchport.load_tf_model(source_of(name) / "model.h5", outputs=[layer], check=False)
        return net(torch.ones(sizes)).shape

    assert shape("video-tf2.h5", "time_distributed", 5, 3, 6, 6, 1) == (5, 3, 8)
    assert shape("transfer-tf2.h5", "base", 5, 6, 6, 3) == (5, 2, 2, 2)


def test_the_suggested_recording_names_no_tensors_since_keras_names_its_own(tmp_path, capsys):
    command = ["translate", str(source_of("text-tf2.h5") / "model.h5"), "-o"]
    main([*command, str(tmp_path / "whole")])
    assert "model.h5 --no-layers --data your_batch.npz" in capsys.readouterr().out
    main([*command, str(tmp_path / "part"), "--output", "bidirectional", "--no-training"])
    assert "record_outputs.py" not in capsys.readouterr().out


def test_copies_with_different_weights_stay_apart(tmp_path):
    with opened_copy("shared_layer-tf2.h5", tmp_path) as file:
        file["model_weights/model/shared/bias:0"][0] += 1
    net = torchport.load_tf_model(tmp_path / "model.h5", check=False)
    assert trained_numbers(net) == 4 * (3 * 3 + 3)  # the other two copies are still one


def test_joining_copies_that_no_optimizer_trained_is_announced(tmp_path):
    with opened_copy("shared_layer-tf2.h5", tmp_path) as file:
        del file["optimizer_weights"]
    with pytest.warns(TorchportWarning, match="equal copies of shared in"):
        net = torchport.load_tf_model(tmp_path / "model.h5", check=False)
    assert trained_numbers(net) == 3 * (3 * 3 + 3)


def test_theanos_convolutions_are_refused_and_its_other_layers_are_not(tmp_path):
    def from_theano(name):
        with opened_copy(name, tmp_path) as file:
            file.attrs["backend"] = "theano"
        return torchport.load_tf_model(tmp_path / "model.h5", check=False)

    with pytest.raises(CheckpointError, match=r"Theano trained it.*save it again"):
        from_theano("transfer-2.2.4.h5")
    assert trained_numbers(from_theano("used_before-2.2.4.h5")) == 12 + 8 + 3


def test_a_function_is_not_taken_for_one_of_its_name_in_another_package(tmp_path):
    file = with_text_replaced("functions-tf2.h5", tmp_path, "math.tanh", "image.transpose")
    with pytest.raises(TorchportError, match=r"'image\.transpose' is not known"):
        torchport.load_tf_model(file)


def test_a_models_own_hard_swish_has_the_usual_formula_and_a_warning(tmp_path):
    source = source_of("unet-tf2.h5")
    x = torch.tensor(np.load(source / "io.npz")["a_in_0"])

    def output(activation):
        file = with_text_replaced("unet-tf2.h5", tmp_path, '"sigmoid"', f'"{activation}"')
        return torchport.load_tf_model(file, check=False)(x)

    with pytest.warns(TorchportWarning, match="'hard_swish' was the model's own"):
        found = output("hard_swish")
    torch.testing.assert_close(found, torch.nn.functional.hardswish(output("linear")))


@pytest.mark.parametrize(
    ("text", "initializer", "is_first"),
    [
        ("2.2.4-tf", {"config": {"dtype": "float32"}}, True),
        ("2.2.4-tf", "glorot_uniform", False),  # as a custom layer saves it
        ("2.3.0-tf", {"config": {"dtype": "float32"}}, False),  # one of tf.compat.v1's
    ],
)
def test_tensorflow_1_is_told_from_2(text, initializer, is_first):
    assert find_version(text, {"kernel_initializer": initializer}).is_tensorflow_1 == is_first
