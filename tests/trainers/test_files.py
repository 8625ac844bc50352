"""Logs, images and checkpoints."""

import copy
import csv

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from tests.helpers.events import read_events
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.trainers.ports import (
    BATCHES,
    CONFIG,
    FOLDER,
    Base,
    Model,
    first_model,
    fit,
    make,
    recorded_weights,
)
from torchport.runtime import Engine, RunConfig
from torchport.runtime.checkpointing.files import list_checkpoints, read_checkpoint
from torchport.trainers.images import image_grid
from torchport_compat import open_checkpoint
from torchport_compat.errors import CheckpointError, ConfigError, TorchportError, TorchportWarning


class Drawing(Base):
    def make_losses(self, batch):
        self.img_ops["inputs/../x"] = batch["x"].view(8, 1, 2, 3)
        self.img_ops["copies"] = lambda: self.model(batch["x"]).view(8, 2, 3)
        return super().make_losses(batch)


@pytest.mark.parametrize("to_tensorboard", [False, True])
def test_images_are_written_at_the_doubling_interval(to_tensorboard, tmp_path):
    config = CONFIG | {"num_steps": 13, "log_freq": 6, "log_images_to_tensorboard": to_tensorboard}
    fit(Drawing(config, Model()), default_root_dir=tmp_path)

    steps = [0, 2, 4, 6, 12]
    names = {f"{name}_{step:07}.png" for name in ("inputs____x", "copies") for step in steps}
    assert {path.name for path in tmp_path.rglob("*.png")} == names
    picture = np.asarray(Image.open(tmp_path / "inputs____x_0000004.png"))
    assert picture.shape == (3 * 2, 3 * 3, 3)
    np.testing.assert_allclose(
        picture[2:4, 3:6, 0].ravel() / 127.5 - 1, BATCHES[4]["x"][4], atol=0.01
    )
    logged = read_events(tmp_path)
    assert len(logged.Tags()["images"]) == 2 * to_tensorboard
    if to_tensorboard:
        assert [image.step for image in logged.Images("copies")] == steps


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_channels_may_come_first_or_last(channels):
    images = torch.rand(3, channels, 5, 7) * 2 - 1
    grid = image_grid("x", images)
    assert grid.shape == (10, 14, max(channels, 3))
    np.testing.assert_array_equal(grid, image_grid("x", images.permute(0, 2, 3, 1).numpy()))


def test_flat_images_are_refused():
    with pytest.raises(ConfigError, match=r"img_ops\['x'\].*\[8, 64\]"):
        image_grid("x", torch.zeros(8, 64))


def test_scalars_reach_lightnings_loggers(tmp_path):
    fit(make("staged", num_steps=9), logger=(logger := CSVLogger(tmp_path)))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        stages = [(row["step"], row["stage"]) for row in csv.DictReader(file) if row["stage"]]
    assert stages == [("0", "1.0"), ("2", "1.0"), ("4", "2.0"), ("8", "2.0")]


def test_a_table_shows_each_optimizers_parameters(capsys):
    model = Model()
    model.spare = nn.Linear(1, 1, bias=False)
    fit(make("base", model, num_steps=1))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[:2] == [
        ["encoder", "(AdamOptimizer):", "28", "values"],
        ["encoder.weight", "[4,", "6]", "24"],
    ]
    assert [row[0] for row in rows[-2:]] == ["in", "spare.weight"]


def test_nothing_is_written_where_no_folder_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(Drawing(CONFIG | {"num_steps": 3}, Model()))
    Engine(Drawing(CONFIG | {"num_steps": 3, "ckpt_freq": 1}, Model())).train(lambda: BATCHES)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("through_engine", [False, True])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 4, 6, 8, 10, 12, 13]),
        ({"ckpt_freq": 5}, [0, 5, 10, 13]),
        ({"ckpt_freq": 5, "ckpt_keep": 2}, [10, 13]),
    ],
)
def test_saves_as_the_config_says_and_at_the_end(settings, expected, through_engine, tmp_path):
    if through_engine:
        Engine(make("base", num_steps=13, **settings), tmp_path).train(lambda: BATCHES[:2])
    else:
        fit(make("base", root=tmp_path, num_steps=13, **settings), BATCHES[:2])
    assert list(list_checkpoints(tmp_path)) == expected


def test_a_run_config_decides_where_the_config_is_silent(tmp_path):
    engine = Engine(make("base"), tmp_path, RunConfig(save_checkpoints_steps=15))
    engine.train(lambda: BATCHES)
    assert list(list_checkpoints(tmp_path)) == [15, 30, 40]


@pytest.mark.parametrize("step", [0, 10, 40])
def test_resuming_neither_repeats_a_step_nor_overshoots(step, tmp_path):
    fit(whole := make("nested", root=tmp_path))
    resumed = make("nested", Model(), tmp_path / "resumed")
    fit(resumed, ckpt_path=tmp_path / f"torchport-{step}.ckpt")
    assert resumed.global_step == 40
    assert_same_weights(resumed.model, whole.model)


def test_initialize_carries_on_from_a_native_folder(tmp_path):
    fit(make("staged", root=tmp_path, num_steps=20))
    module = make("staged", Model())
    module.initialize(tmp_path)
    Engine(module).restore(lambda: BATCHES)
    assert (module.global_step, module.model.stage) == (20, 2)
    fit(module)
    assert_same_weights(module.model, recorded_weights("staged", "last"), atol=1e-5)


@pytest.mark.parametrize("source", ["native", "tensorflow"])
def test_retraining_counts_from_zero_with_the_saved_weights(source, tmp_path):
    fit(first := make("base", root=tmp_path, num_steps=20))
    module = make("base", Model(), num_steps=1)
    module.initialize(tmp_path if source == "native" else FOLDER / "base", retrain=True)
    fit(module)

    assert module.global_step == 1
    after_run_once = {"decoder.bias": BATCHES[0]["x"].mean(0)}
    assert_same_weights(module.model, first.model.state_dict() | after_run_once, atol=1e-5)
    assert module.named_optimizers["encoder"].state[module.model.encoder.bias]["step"] == 19


def test_a_restarted_retraining_resumes_its_own_run(tmp_path):
    fit(make("base", root=tmp_path / "old", num_steps=5))

    def retrain(folder, steps):
        module = make("base", Model())
        module.initialize(tmp_path / "old", retrain=True)
        Engine(module, tmp_path / folder).train(lambda: BATCHES, max_steps=steps)
        return module

    retrain("new", 3)
    assert_same_weights(retrain("new", 7).model, retrain("whole", 7).model)
    with pytest.raises(ConfigError, match="another folder"):
        retrain("old", 7)


def test_a_wrong_path_fails_at_once(tmp_path):
    with pytest.raises(CheckpointError):
        make("base").initialize(tmp_path / "model.ckpt-7")
    with pytest.raises(CheckpointError):
        make("base").initialize(tmp_path / "torchport-7.ckpt")


def with_pretrained_part(value):
    model = first_model()
    model.add_module("__noinit__features", nn.Linear(2, 2))
    nn.init.constant_(model.get_submodule("__noinit__features").weight, value)
    return model


def start_from(module, path, how):
    if how == "ckpt_path":
        fit(module, ckpt_path=path)
    elif how == "engine":
        Engine(module, path.parent).restore(lambda: BATCHES)
    else:
        module.initialize(path)
        fit(module)


@pytest.mark.parametrize("how", ["ckpt_path", "engine", "initialize"])
def test_noinit_variables_are_neither_saved_nor_restored(how, tmp_path):
    fit(first := make("base", with_pretrained_part(1), tmp_path, num_steps=5))
    path = tmp_path / "torchport-5.ckpt"
    assert not [name for name in read_checkpoint(path)["state_dict"] if "__noinit__" in name]

    start_from(module := make("base", with_pretrained_part(2), num_steps=5), path, how)
    assert torch.equal(module.model.encoder.weight, first.model.encoder.weight)
    assert module.model.state_dict()["__noinit__features.weight"].eq(2).all()


def test_initialize_with_no_path_redraws_all_but_noinit_variables():
    module = make("base", with_pretrained_part(1), num_steps=3)
    fit(module)
    before = copy.deepcopy(module.model.state_dict())
    module.initialize()
    same = [name for name, value in module.model.state_dict().items() if value.equal(before[name])]
    assert same == ["__noinit__features.weight", "__noinit__features.bias"]
    assert module.global_step == 0
    assert not module.named_optimizers["encoder"].state


class NewCritic(Base):
    def get_restore_variables(self):
        return [name for name in super().get_restore_variables() if "critic" not in name]


@pytest.mark.parametrize("how", ["ckpt_path", "engine", "initialize", "tensorflow"])
def test_a_part_that_is_not_restored_may_have_changed(how, tmp_path):
    fit(make("base", root=tmp_path, num_steps=20))
    model = Model()
    model.critic = nn.Linear(6, 1)
    critic = copy.deepcopy(model.critic.state_dict())
    module = NewCritic(CONFIG | {"num_steps": 20}, model)
    start_from(
        module, FOLDER / "base" if how == "tensorflow" else tmp_path / "torchport-20.ckpt", how
    )

    torch.testing.assert_close(model.critic.state_dict(), critic)
    assert not module.named_optimizers["critic"].state
    with open_checkpoint(FOLDER / "base") as expected:
        slot = module.named_optimizers["decoder"].state[model.decoder.bias]["m"]
        np.testing.assert_allclose(slot, expected["model/decoder/bias/Adam"], atol=1e-5)
        np.testing.assert_allclose(
            model.decoder.bias.data, expected["model/decoder/bias"], atol=1e-5
        )


def test_a_variable_that_is_not_saved_leaves_no_slots_either(tmp_path):
    class Forgetful(Base):
        def get_checkpoint_variables(self):
            return [name for name in self.get_init_variables() if "critic" not in name]

    fit(Forgetful(CONFIG | {"num_steps": 3}, Model(), tmp_path))
    checkpoint = read_checkpoint(tmp_path)
    assert len(checkpoint["state_dict"]) == 4
    assert [len(state["state"]) for state in checkpoint["optimizer_states"]] == [2, 2, 0]


def test_slots_follow_their_keys_when_the_losses_change_order(tmp_path):
    class Reversed(Base):
        def make_losses(self, batch):
            return dict(reversed(super().make_losses(batch).items()))

    Engine(make("base"), tmp_path).train(lambda: BATCHES, steps=9)
    Engine(module := Reversed(CONFIG, Model()), tmp_path).train(lambda: BATCHES)
    assert_same_weights(module.model, recorded_weights("base", "last"), atol=1e-5)


def test_another_trainers_checkpoint_is_refused(tmp_path):
    Engine(make("base"), tmp_path).train(lambda: BATCHES, steps=2)
    with pytest.raises(CheckpointError, match="no optimizer '0/model'"):
        Engine(make("turns"), tmp_path).train(lambda: BATCHES)


def test_noinit_variables_need_no_tensorflow_variable():
    module = make("base", with_pretrained_part(2), num_steps=20)
    start_from(module, FOLDER / "base", "initialize")
    assert module.global_step == 20
    assert module.model.state_dict()["__noinit__features.weight"].eq(2).all()


@pytest.mark.parametrize("kind", [Base, NewCritic])
def test_a_tensorflow_checkpoint_that_does_not_fit_changes_nothing(kind):
    model = Model()
    model.extra = nn.Linear(9, 9)
    before = copy.deepcopy(model.state_dict())
    module = kind(CONFIG, model)
    module.initialize(FOLDER / "base")
    for _ in range(2):  # a second try must not train from scratch
        with pytest.raises(TorchportError, match=r"extra\.weight"):
            fit(module)
    assert_same_weights(module.model, before)
    assert not module.named_optimizers["encoder"].state


def test_layers_under_other_names_are_matched_by_the_order_of_the_losses():
    model = Model()
    model.critic = nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 1, bias=False))
    module = make("turns", model)
    module.initialize(FOLDER / "turns")
    fit(module)
    expected = recorded_weights("turns", "last")["critic.score.weight"]
    torch.testing.assert_close(model.critic[2].weight.data, expected, rtol=0, atol=1e-5)
    assert module.tf_report.names["model/critic/hidden/kernel"] == "critic.0.weight"


def test_initialize_also_serves_validation(tmp_path):
    def error(module):
        trainer = make_trainer()
        return trainer.validate(module, DataLoader(BATCHES, batch_size=None))[0]["val_error"]

    fit(trained := make("base", num_steps=20))
    (restored := make("base", Model())).initialize(FOLDER / "base")
    assert error(restored) == pytest.approx(error(trained), rel=1e-4)


def test_load_from_checkpoint_gives_the_weights_and_the_step(tmp_path):
    trained = make("base")
    fit(trained, max_steps=3).save_checkpoint(tmp_path / "a.ckpt")
    loaded = Base.load_from_checkpoint(tmp_path / "a.ckpt", config=CONFIG, model=Model())
    assert_same_weights(loaded.model, trained.model)
    assert loaded.global_step == 3


def test_starting_afresh_in_another_runs_folder_is_warned_of(tmp_path):
    fit(make("base", root=tmp_path), max_steps=3)
    with pytest.warns(TorchportWarning, match="holds a run that reached step 3"):
        fit(make("base", root=tmp_path), max_steps=2)
