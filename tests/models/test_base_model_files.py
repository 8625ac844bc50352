import json
import shutil

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.weights import assert_same_weights
from tests.models.digits import RECIPE, TEST, TRAINING, Digits, arrays, examples
from torchport_compat.errors import CheckpointError, TorchportError


@pytest.fixture
def tf_run(fixtures):
    return fixtures / "models/base_model"


class Noisy(torch.utils.data.Dataset):
    rows = examples(TRAINING)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {**self.rows[index], "image": self.rows[index]["image"] + np.random.rand(1, 8, 8)}


class Changed(Digits):
    default_config = {**Digits.default_config, "classes": 12}

    def _build(self, **config):
        self.scale = torch.nn.Parameter(torch.ones(3))  # first, so that every position moves
        super()._build(**config)


@pytest.mark.parametrize("flexible", [True, False])
def test_a_tensorflow_training_checkpoint_carries_on_along_its_curve(tf_run, flexible):
    model, losses = Digits({"training": arrays(np.roll(TRAINING, -10 * 8))}), Losses()
    report = model.load(tf_run, flexible)
    assert report.global_step == model.global_step == 10
    assert {"conv.weight", "bn.running_var", "fc.bias"} <= set(report.found)
    assert report.missing == report.mismatched == report.unused == []
    model.fit(10, hooks=[losses])
    recorded = json.loads((tf_run / "towers.json").read_text())["1"]["losses"]
    np.testing.assert_allclose(losses.values, recorded[10:], rtol=0, atol=1e-5)


def test_a_model_without_data_loads_for_prediction(tf_run, tmp_path):
    class Serving(Digits):
        default_config = {"classes": 10}

    trained = Digits({"training": arrays(TRAINING)})
    trained.load(tf_run)
    for source in (tf_run, trained.save(tmp_path)):
        model = Serving()
        model.load(source)
        assert_same_weights(model, trained)
        assert model.predict(arrays(TEST), "digit", batch=True).shape == (23,)


@pytest.mark.parametrize("native", [True, False])
def test_flexible_loading_reports_what_it_skips(tf_run, tmp_path, native, caplog):
    source = Digits({"training": arrays(TRAINING)})
    source.load(tf_run)
    path = source.save(tmp_path) if native else tf_run
    model = Changed({"training": arrays(TRAINING)})
    before = Changed()
    before.load_state_dict(model.state_dict())
    with pytest.raises(TorchportError, match=r"fc\.weight"):
        model.load(path, flexible_restore=False)
    assert_same_weights(model, before)

    report = model.load(path)
    assert (report.missing, set(report.mismatched)) == (["scale"], {"fc.weight", "fc.bias"})
    assert "conv.weight" in report.found
    assert "missing: scale" in caplog.text
    assert torch.equal(model.conv.weight, source.conv.weight)
    assert torch.equal(model.fc.weight, before.fc.weight)
    slots = [
        each.named_optimizers["loss"].state[each.conv.weight]["rms"] for each in (model, source)
    ]
    assert torch.equal(*slots)
    model.fit(1)
    assert model.global_step == 11


@pytest.mark.parametrize("dataset", [arrays(TRAINING), Noisy()], ids=["arrays", "augmented"])
def test_save_and_load_resume_exactly(tmp_path, dataset):
    def start():
        torch.manual_seed(0)
        return Digits({"training": dataset}, run_config={"seed": 1})

    unbroken, first, second = start(), start(), start()
    unbroken.fit(16, hooks=[torchport.RecipeCallback(RECIPE)])
    first.fit(5, checkpoint_path=tmp_path / "model", hooks=[torchport.RecipeCallback(RECIPE)])
    second.load(tmp_path)
    second.fit(11, hooks=[torchport.RecipeCallback(RECIPE)])
    assert_same_weights(second, unbroken)


def test_saving_before_training_and_every_way_to_name_the_file(tmp_path):
    model = Digits()
    path = model.save(str(tmp_path / "run/model.ckpt"))
    assert path == tmp_path / "run/model-0.ckpt"
    for name in ("run", "run/model.ckpt", "run/model", "run/model.ckpt-0", "run/model-0.ckpt"):
        other = Digits()
        other.load(tmp_path / name)
        assert_same_weights(other, model)


def test_its_files_lie_beside_tensorflows_and_then_come_first(tf_run, tmp_path):
    folder = shutil.copytree(tf_run, tmp_path / "run")
    model = Digits({"training": arrays(TRAINING)})
    model.load(folder)
    model.fit(3, save_interval=1, checkpoint_path=folder / "model.ckpt")
    assert all((folder / path.name).read_bytes() == path.read_bytes() for path in tf_run.iterdir())
    assert Digits().load(folder).global_step == 13
    assert Digits().load(folder / "model.ckpt-10").global_step == 10


def test_loading_nothing_is_an_error(tmp_path):
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(CheckpointError, match=path.name):
            Digits().load(path)
    torch.save({"state_dict": {"other": torch.ones(1)}}, tmp_path / "other.ckpt")
    with pytest.raises(CheckpointError, match=r"Nothing in .* fits"):
        Digits().load(tmp_path / "other.ckpt")
