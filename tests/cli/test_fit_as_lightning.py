"""`torchport fit` treats a configuration as LightningCLI does, and `export` takes its run."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.cli import LightningCLI

import torchport
from tests.export.exported import Exported
from tests.front_ends.modules import CASES, NET, Data, X, predictions, spec
from tests.helpers.events import scalars
from tests.helpers.weights import assert_same_weights
from torchport.demo import load_digits

DATA = spec(f"{Data.__module__}.Data")
HOOKED = spec(f"{__name__}.Hooked")
CLASSIFIER = spec("torchport.ClassificationEstimatorModule", model=NET, metrics=["accuracy"])
calls = []


class Hooked(Data):
    """Each hook leaves a trace, and those of a batch change the result."""

    def __init__(self):
        super().__init__()
        self.batches = 0

    def prepare_data(self):
        calls.append("prepare_data")

    def setup(self, stage):
        calls.append(("setup", stage, self.trainer.world_size))

    def teardown(self, stage):
        calls.append(("teardown", stage))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.batches += self.trainer.training
        return {**batch, "x": batch["x"] + self.batches}

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return {**batch, "x": -batch["x"]}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["x"] / 4, batch["y"]

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state_dict):
        self.batches = state_dict["batches"]


class OwnData(torchport.ClassificationEstimatorModule):
    def __init__(self):
        super().__init__(torch.nn.Sequential())

    def prepare_data(self):
        calls.append("prepare_data")

    def setup(self, stage):
        calls.append(("setup", stage, self.trainer.world_size))
        self.model.append(torch.nn.Linear(4, 3))
        self.data = Data()

    def train_dataloader(self):
        return self.data.train_dataloader()


class Watched(torchport.adanet.Iteration):
    def on_train_end(self):
        calls.append(self.number)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls.clear()
    return tmp_path


@pytest.fixture
def fit(cli, folder):
    def run(model, data=DATA, *flags, **sections):
        config = {"seed_everything": 0, "model_dir": "run", "model": model, "data": data}
        (folder / "run.yaml").write_text(yaml.safe_dump({**config, **sections}))
        status, out, err = cli("fit", "-c", "run.yaml", *flags)
        assert status == 0, err
        return out

    return run


def saved(step, run="run"):
    return torch.load(f"{run}/torchport-{step}.ckpt", weights_only=True)["state_dict"]


@pytest.fixture
def stock(monkeypatch):
    def run(**config):
        monkeypatch.setattr(sys, "argv", ["main.py"])
        monkeypatch.setattr(os, "environ", dict(os.environ))  # it leaves its seed there
        config["trainer"] |= {"accelerator": "cpu", "devices": 1, "enable_checkpointing": False}
        config["trainer"] |= {"logger": False, "enable_progress_bar": False}
        return LightningCLI(args={"subcommand": "fit", "fit": {"seed_everything": 0, **config}})

    return run


def test_a_data_modules_hooks_and_state_act_as_under_a_trainer(fit, stock):
    twin = stock(model=CLASSIFIER, data=HOOKED, trainer={"max_epochs": 2})
    expected = calls.copy()
    calls.clear()
    fit(CLASSIFIER, HOOKED, trainer={"max_steps": 6})
    assert calls == expected == ["prepare_data", ("setup", "fit", 1), ("teardown", "fit")]
    out = fit(CLASSIFIER, HOOKED, trainer={"max_epochs": 2})  # from the middle of an epoch
    assert_same_weights(saved(8), twin.model.state_dict())
    loss = twin.trainer.callback_metrics["val_loss"].item()
    assert scalars("run/eval", "loss").keys() == {4, 8}
    assert scalars("run/eval", "loss")[8] == pytest.approx(loss)
    assert "Validation at step 8: loss " in out


def test_a_module_that_brings_its_data_and_layers_is_set_up_once(fit, stock):
    model = spec(f"{__name__}.OwnData")
    twin = stock(model=model, trainer={"max_steps": 4})
    for steps in (2, 4):
        calls.clear()
        fit(model, None, trainer={"max_steps": steps})
        assert calls == ["prepare_data", ("setup", "fit", 1)]
    assert_same_weights(saved(4), twin.model.state_dict())


def test_a_fast_dev_run_trains_and_validates_and_writes_nothing(fit, folder):
    out = fit(CLASSIFIER, DATA, "--trainer.fast_dev_run=2")
    assert "Validation at step 2: " in out
    assert "Step 2: no checkpoint" in out
    assert not (folder / "run").exists()


def test_a_time_limit_is_the_only_one_when_no_other_is_given(fit):
    stopper = spec("EarlyStopping", monitor="val_loss", min_delta=10.0, patience=2)
    assert "Step 12:" in fit(
        CLASSIFIER, trainer={"max_time": "00:01:00:00", "callbacks": [stopper]}
    )


def test_a_stock_clis_saved_configuration_runs_with_its_optimizer_and_scheduler(cli, stock):
    twin = stock(
        model=CLASSIFIER,
        data=DATA,
        trainer={"max_epochs": 3},
        optimizer=spec("torch.optim.SGD", lr=0.1, momentum=0.5),
        lr_scheduler=spec("torch.optim.lr_scheduler.StepLR", step_size=1),
    )
    for epochs in (2, 3):
        status, _, err = cli(
            "fit", "-c", "config.yaml", f"--trainer.max_epochs={epochs}", "--model_dir=run"
        )
        assert status == 0, err
    assert_same_weights(saved(12), twin.model.state_dict(), atol=1e-7)


@pytest.mark.parametrize(
    ("trainer", "steps"),
    [
        ({"val_check_interval": 2}, [2, 4, 6, 8]),
        ({"val_check_interval": 3, "check_val_every_n_epoch": None}, [3, 6]),
        ({"check_val_every_n_epoch": 2}, [8]),
        ({"limit_val_batches": 0}, []),
    ],
)
def test_it_validates_when_the_trainer_section_says_also_after_a_resume(
    fit, folder, trainer, steps
):
    for stop in (5, 8):
        fit(CLASSIFIER, trainer={**trainer, "max_steps": stop})
    assert (list(scalars("run/eval", "loss")) if (folder / "run/eval").exists() else []) == steps


def test_two_processes_validate_each_example_once(fit):
    fit(CLASSIFIER, trainer={"max_epochs": 1, "devices": 2})
    module = torchport.ClassificationEstimatorModule.load_from_checkpoint("run/torchport-2.ckpt")
    expected = torchport.Estimator(module).evaluate(Data().val_dataloader())
    assert scalars("run/eval", "loss") == {2: pytest.approx(expected["loss"])}


def test_callbacks_monitor_the_validation(fit):
    stopper = spec("EarlyStopping", monitor="val_loss", min_delta=10.0, patience=2)
    assert "Step 12:" in fit(CLASSIFIER, trainer={"max_epochs": 9, "callbacks": [stopper]})


@pytest.mark.parametrize("limit", [{"max_steps": 12}, {"max_epochs": 3}])
def test_it_runs_a_whole_search(fit, folder, limit):
    for _ in range(2):
        assert "Step 12: run/torchport-12.ckpt" in fit(CASES["adanet"].config, trainer=limit)
    assert len(list(folder.glob("run/architecture-*.json"))) == 3
    whole = torchport.adanet.Estimator.from_iteration(CASES["adanet"].make(), None, {"seed": 0})
    whole.train(Data(pairs=True).train_dataloader(), max_steps=12)
    assert_same_weights(saved(12), whole.module.state_dict())


@pytest.mark.parametrize(("index", "step"), [(0, 300), (1, 90)])
def test_the_manuals_configurations_run(index, step, cli, folder):
    page = (Path(__file__).parents[2] / "docs/fit.md").read_text()
    (folder / "run.yaml").write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[index])
    x, y = load_digits()
    np.savez("digits.npz", x=x[:100, None], y=y[:100])
    status, out, err = cli("fit", "-c", "run.yaml")
    assert (status, err) == (0, "")
    assert f"Step {step}: " in out


def test_a_search_keeps_its_class_and_its_own_optimizers(fit, cli):
    fit({**CASES["adanet"].config, "class_path": f"{__name__}.Watched"}, trainer={"max_steps": 8})
    assert calls == [0, 1]
    status, _, err = cli("fit", "-c", "run.yaml", "--optimizer=Adam")
    assert status == 1
    assert "Leave the optimizer section out" in err


@pytest.mark.parametrize("name", CASES)
def test_export_needs_only_the_run(name, fit, cli, folder, monkeypatch):
    fit(CASES[name].config, trainer={"max_steps": 6})
    module = CASES[name].kind.load_from_checkpoint("run/torchport-6.ckpt", weights_only=True)
    (folder / "run.yaml").unlink()
    (folder / "elsewhere").mkdir()
    shutil.move("run", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    status, _, err = cli("export", "moved", "-o", "m.onnx")
    assert (status, err) == (0, "")
    expected = predictions(module)
    expected = list(expected.values()) if isinstance(expected, dict) else [expected]
    torch.testing.assert_close(Exported("m.onnx").run(X), expected)


def test_an_edflow_run_exports_though_no_entry_is_named_like_forwards_parameter(fit, cli):
    linear = spec("torch.nn.Linear", in_features=4, out_features=3)
    fit(spec(CASES["edflow"].config["class_path"], config={"lr": 0.1}, model=linear))
    weights = saved(4)
    for name, flags in {"a": [], "b": ["-c", "run.yaml", "--input-shape", "1,4"]}.items():
        assert cli("export", "run", "-o", f"{name}.onnx", *flags)[0] == 0
        expected = X @ weights["model.weight"].T + weights["model.bias"]
        torch.testing.assert_close(Exported(f"{name}.onnx").run(X), [expected])


def test_export_remembers_the_flags_and_warns_of_another_configuration(fit, cli, folder):
    fit(CLASSIFIER, DATA, "--model.init_args.class_type=multi")
    assert cli("export", "run", "-c", "run.yaml", "-o", "m.onnx")[::2] == (0, "")
    probabilities, logits = Exported("m.onnx").run(X)
    torch.testing.assert_close(probabilities, logits.sigmoid())
    kind = torchport.ClassificationEstimatorModule
    assert kind.load_from_checkpoint("run/torchport-4.ckpt").class_type == "multi"

    (folder / "other.yaml").write_text(yaml.safe_dump({"model": CASES["estimator"].config}))
    status, _, err = cli("export", "run", "-c", "other.yaml", "-o", "other.onnx")
    assert status == 0
    assert "differs from the run's own config.yaml in the model's init_args." in err


def test_the_saved_configuration_carries_the_run_on_and_spares_a_file_of_that_name(
    fit, cli, folder
):
    (folder / "run").mkdir()
    (folder / "run/config.yaml").write_text("mine")
    before = list(sys.path), dict(os.environ), torch.get_rng_state()
    fit(CLASSIFIER, DATA, "--trainer.max_steps=2")
    assert (sys.path, dict(os.environ)) == before[:2]
    assert torch.equal(torch.get_rng_state(), before[2])
    assert (folder / "run/config.yaml").read_text() == "mine"
    assert "Step 2:" in cli("fit", "-c", "run/torchport-config.yaml")[1]
    (folder / "longer.yaml").write_text("trainer: {max_steps: 3}")
    assert "Step 3: run/" in cli("fit", "-c", "run/torchport-config.yaml", "-c", "longer.yaml")[1]


def test_a_configuration_that_does_not_fit_the_run_leaves_the_saved_one(fit, cli, folder):
    fit(CLASSIFIER)
    before = (folder / "run/config.yaml").read_text()
    flags = [
        "--model.init_args.model",
        yaml.safe_dump(spec("torch.nn.Linear", in_features=4, out_features=3)),
    ]
    assert cli("fit", "-c", "run.yaml", *flags)[0] == 1
    assert (folder / "run/config.yaml").read_text() == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--ckpt_path=some.ckpt", "takes no ckpt_path"),
        ("--trainer.limit_train_batches=2", "takes no trainer.limit_train_batches"),
        ("--trainer.reload_dataloaders_every_n_epochs=1", "reload_dataloaders_every_n_epochs"),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(fit, cli, flag, message):
    assert "max_steps: -1" in fit(CLASSIFIER, DATA, "--print_config")
    status, _, err = cli("fit", "-c", "run.yaml", flag)
    assert status == 1
    assert message in err


def test_no_optimizer_of_ours_makes_one_of_torchs_names_ambiguous():
    pending = [torchport.optim.TFOptimizer]
    for optimizer in pending:
        pending += optimizer.__subclasses__()
    ours = {x.__name__ for x in pending if x.__module__.startswith("torchport.")}
    assert "KerasAdam" in ours
    assert ours.isdisjoint(torch.optim.__all__)
