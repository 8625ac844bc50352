"""Keras files against the outputs that tools/record/keras_models*.py recorded with them."""

import json
import random
import shutil
import warnings
import zipfile

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.archives import folders_in, unpacked
from tests.helpers.translations import (
    KERAS_MODELS,
    assert_recorded_outputs,
    assert_translates,
    compare_export,
    imported,
    translate_model,
)
from torchport.cli import main
from torchport.translation.keras.table import LAYERS
from torchport.translation.reading import read_model
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.errors import CheckpointError, TorchportError, TorchportWarning
from torchport_compat.mapping.keras_config import texts_in

ARCHIVES = {name: archive for archive in KERAS_MODELS for name in folders_in(archive)}
HOLES = [name for name in ARCHIVES if name.startswith("holes")]
QUICK = {"sequential-2.0.5.h5", "nested_train-tf2.h5", "merges-3.16.keras", "cudnn-tf1.h5"}
WHOLE = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in ARCHIVES
    if name not in HOLES
]


def source_of(name):
    return unpacked(ARCHIVES[name]) / name


def file_of(name):
    return next(source_of(name).glob("model.*"))


def edited(name, folder, change):
    """A copy of a `.keras` file whose configuration has been changed in place."""
    with zipfile.ZipFile(file_of(name)) as old, zipfile.ZipFile(folder / "x.keras", "w") as new:
        config = json.loads(old.read("config.json"))
        change(config)
        for member in old.namelist():
            is_config = member == "config.json"
            new.writestr(member, json.dumps(config) if is_config else old.read(member))
    return folder / "x.keras"


def settings_of(config, kind):
    return next(x["config"] for x in config["config"]["layers"] if x["class_name"] == kind)


@pytest.mark.parametrize("name", WHOLE)
def test_a_model_gives_kerass_outputs(name, tmp_path):
    source = source_of(name)
    report = assert_translates(source, tmp_path)
    net, recorded = imported(tmp_path / "model.py").load(), np.load(source / "io.npz")
    assert_recorded_outputs(net, source, report)
    for label in ("train", "after"):  # the second shows what the first did to moving statistics
        if f"{label}_in_0" in recorded:
            assert_recorded_outputs(net.train(label == "train"), source, report, [label])


@pytest.mark.slow
def test_each_layer_in_the_table_is_in_a_recorded_model():
    seen = set()
    for name in ARCHIVES:
        if name.endswith(("-3.16.keras", "-tf2.h5", "-tf1.h5")):
            with open_checkpoint(file_of(name)) as checkpoint:
                seen.update(texts_in(checkpoint.keras_config()))
    inner = {kind for kind in LAYERS if kind.endswith("Cell") and kind[:-4] in seen}
    aliases = {"BatchNormalizationV1", "SyncBatchNormalization", "GroupedQueryAttention", "Layer"}
    elsewhere = {kind for kind in LAYERS if kind.startswith(("Random", "Add"))} | {"ops"}
    assert LAYERS.keys() - seen - inner - aliases - elsewhere == set()


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if "tf2.h5" in x else pytest.mark.slow) for x in HOLES]
)
def test_lambdas_and_custom_layers_are_left_to_the_user_by_name(name, tmp_path):
    with pytest.raises(TorchportError, match=r"(?s)own_attention.*gain.*first_step.*never loaded"):
        translate_model(source_of(name), tmp_path / "port")
    assert not (tmp_path / "port").exists()

    report = translate_model(source_of(name), tmp_path, allow_missing=True)
    net = imported(tmp_path / "model.py").load()
    with pytest.raises(NotImplementedError, match="missing_first_step"):
        net(torch.zeros(1, 3, 4))
    filled = {"first_step": lambda x: x[:, 0], "gain": torch.mul, "own_attention": torch.mul}
    net.forward.__globals__.update({f"missing_{key}": body for key, body in filled.items()})
    assert_recorded_outputs(net, source_of(name), report)


def test_any_layer_can_be_an_input_or_an_output():
    file, recorded = file_of("holes-tf2.h5"), np.load(source_of("holes-tf2.h5") / "io.npz")
    first = torchport.load_tf_model(file, outputs=["before"])
    middle = torchport.load_tf_model(file, inputs=["first_step"], outputs=["between"])
    last = torchport.load_tf_model(file, inputs=["own_attention"])
    with open_checkpoint(file) as saved:
        gains = [torch.tensor(saved[key]) for key in saved if key.endswith("gain:0")]
    y = last(middle(first(torch.tensor(recorded["a_in_0"]))[:, 0]) * gains[0] * gains[1])
    torch.testing.assert_close(y, torch.tensor(recorded["a_out_0"]))


@pytest.mark.parametrize("name", ["nested_train-tf2.h5", "nested_train-3.10.0.keras"])
def test_the_map_loads_the_models_other_files_and_frozen_layers_stay_frozen(name, tmp_path):
    report = translate_model(source_of(name), tmp_path, check=False)
    net = imported(tmp_path / "model.py").Net().eval()
    torchport.load_tf_checkpoint(net, file_of(name), name_map=tmp_path / "map.yaml")
    assert_recorded_outputs(net, source_of(name), report)
    # One dense layer, and a whole inner model of two and a norm.
    assert sum(not x.requires_grad for x in net.parameters()) == 2 + 6


def test_dropout_and_noise_act_in_training_only():
    net = torchport.load_tf_model(file_of("shapes-tf2.h5"), check=False)
    image, line = torch.ones(400, 4, 6, 3), torch.ones(400, 6, 2)
    still, moved = net(image, line)[-4:], net.train()(image, line)[-4:]
    assert all(x.eq(1).all() for x in still)
    # Two dropouts of a half; a shared mask and alpha dropout; one and noise; a factor of noise.
    deviations = [3**0.5, None, (1 + 0.5**2) ** 0.5, 1]
    for x, deviation in zip(moved, deviations, strict=True):
        assert not x.eq(1).all()
        if deviation:
            assert (x.mean(), x.std()) == pytest.approx((1, deviation), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequential-tf2.h5", "cudnn-2.2.4.h5"])
def test_a_model_exports_with_its_free_sizes(name, tmp_path):
    """tools/check_exports.py takes them all."""
    compare_export(source_of(name), tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("Dense", {"lora_rank": 2}, "lora_rank is not known"),
        ("LSTM", {"time_major": True}, "time_major is not known"),
        ("Dense", {"activation": "my_own"}, "'my_own' is not one of Keras's"),
        ("Dense", {"use_bias": False}, "weights are not those of Keras's own"),
        ("Conv1D", {"padding": "full"}, "its padding is 'full'"),
    ],
)
def test_a_setting_that_is_not_understood_is_refused_by_name(kind, change, reason, tmp_path):
    file = edited("sequential-3.16.keras", tmp_path, lambda x: settings_of(x, kind).update(change))
    with pytest.raises(TorchportError, match=reason):
        torchport.load_tf_model(file)


def test_a_setting_that_keras_did_not_save_shows_in_the_noted_shapes(tmp_path):
    def change(config):
        settings_of(config, "Conv2D")["strides"] = [2, 2]

    with pytest.raises(TorchportError, match=r"its settings give \[None, 2, 3, 2\], but it gave"):
        torchport.load_tf_model(edited("shapes-3.16.keras", tmp_path, change))


def test_augmentation_and_mixed_precision_are_left_out_with_a_warning(tmp_path):
    def change(config):
        layer = next(x for x in config["config"]["layers"] if x["class_name"] == "Dropout")
        layer["class_name"], layer["config"]["dtype"] = "RandomFlip", "mixed_float16"

    with pytest.warns(TorchportWarning) as caught:
        torchport.load_tf_model(edited("sequential-3.16.keras", tmp_path, change))
    first, second = (str(warning.message) for warning in caught)
    assert "RandomFlip" in first
    assert "mixed_float16" in second


def test_files_with_no_model_to_translate_say_what_to_do(tmp_path):
    def subclass(config):
        config.update(class_name="Mine", module=None, config={"name": "mine"})

    with pytest.raises(CheckpointError, match=r"subclass, 'Mine'.*SavedModel"):
        torchport.load_tf_model(edited("sequential-3.16.keras", tmp_path, subclass))
    with zipfile.ZipFile(file_of("sequential-3.16.keras")) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert torchport.load_tf_model(tmp_path / "unpacked")(torch.ones(2, 5)).shape == (2, 1)
    shutil.copy(tmp_path / "unpacked/model.weights.h5", tmp_path / "only.weights.h5")
    with pytest.raises(CheckpointError, match=r"only weights.*load_tf_checkpoint"):
        torchport.load_tf_model(tmp_path / "only.weights.h5")


def test_inspect_lists_the_inputs_and_the_layers(capsys):
    main(["inspect", "--graph", str(file_of("dictionaries-tf2.h5"))])
    text = capsys.readouterr().out
    assert text.index("first:0") < text.index("second:0")
    assert "kernel [5, 2]" in text


def test_names_in_a_configuration_never_become_code(tmp_path):
    def change(config):
        for number, layer in enumerate(config["config"]["layers"]):
            layer["config"]["name"] = f'{number}"""\n{{}}\\); raise SystemExit #{{0}}'

    torchport.translate(edited("sequential-3.16.keras", tmp_path, change), tmp_path / "port")
    assert imported(tmp_path / "port/model.py").load()(torch.ones(2, 5)).shape == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sequential", "nested_train", "merges", "norms_train"])
def test_a_damaged_configuration_gets_one_of_our_errors(name, tmp_path):
    rng = random.Random(name)

    def damage(config):
        holders, pending = [], [config]
        while pending:
            if isinstance(item := pending.pop(), dict | list) and item:
                holders.append(item)
                pending += item.values() if isinstance(item, dict) else item
        holder = rng.choice([x for x in holders if "seed" not in x and "module" not in x])
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice([None, -1, 0, 7, 10**12, 0.5, "x", [], {}, [[1]], True])

    refused = 0
    for _ in range(40):
        try:
            with warnings.catch_warnings(action="ignore"):
                torchport.load_tf_model(edited(f"{name}-3.16.keras", tmp_path, damage), check=False)
        except TorchportError:
            refused += 1
    assert 0 < refused < 40


@pytest.mark.slow
def test_attention_with_no_axis_of_heads_exports(tmp_path):
    import onnxruntime

    source = source_of("attention-tf2.h5")
    names = [output.name for output in read_model(file_of("attention-tf2.h5")).keras.outputs]
    net = torchport.load_tf_model(source / "model.h5", outputs=["attention"])
    recorded = np.load(source / "io.npz")
    a, b = ([recorded[f"{size}_in_{index}"] for index in (0, 1)] for size in "ab")
    path = torchport.export_onnx(net, tmp_path / "x.onnx", tuple(a), {"input_1": [1]}).path
    (output,) = onnxruntime.InferenceSession(path).run(None, {"input_1": b[0], "input_2": b[1]})
    np.testing.assert_allclose(output, recorded[f"b_out_{names.index('attention')}"], atol=1e-5)
