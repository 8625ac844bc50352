import numpy as np
import pytest
import torch

import torchport
from torchport.cli.saved_run import configured_module
from torchport.demo import copy_run, load_digits

CONFIG = """\
seed_everything: 1
model_dir: run
model:
  class_path: torchport.ClassificationEstimatorModule
  init_args:
    model: {class_path: torchport.demo.DigitsNet}
    metrics: [accuracy]
    optimizer: MomentumOptimizer
    optimizer_params: {learning_rate: 5e-2, momentum: 0.9}
    recipe_path: run/recipe.yaml
    keep_learning_rate: true
data:
  class_path: torchport.runtime.NpzData
  init_args: {path: digits.npz, batch_size: 50, shuffle: false}
trainer:
  max_steps: 125
run_config:
  save_checkpoints_steps: 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = load_digits()
    np.savez("digits.npz", x=images[:1500, None], y=labels[:1500])
    copy_run("run")
    (tmp_path / "run.yaml").write_text(CONFIG.replace("\n", "\r\n"), encoding="utf-8-sig")
    return tmp_path


def test_it_carries_on_a_tensorflow_run_as_the_estimator_does(cli, folder):
    assert cli("fit", "--config", "run.yaml") == (0, "Step 125: run/torchport-125.ckpt\n", "")
    assert cli("fit", "-c", "run.yaml", "--trainer.max_steps", "127")[0] == 0
    assert (folder / "run/torchport-126.ckpt").exists()
    with configured_module(folder / "run.yaml", None) as module, np.load("digits.npz") as data:
        input_fn = torchport.array_input_fn(data["x"], data["y"], 50)
    torchport.Estimator(module, copy_run("other")).train(input_fn, max_steps=127)
    saved = torch.load("run/torchport-127.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(saved, module.state_dict(), rtol=0, atol=0)


def test_lightnings_words_for_no_limit_and_for_devices(cli):
    flags = ["--trainer.max_epochs=-1", "--trainer.devices=2", "--trainer.accelerator=auto"]
    assert cli("fit", "-c", "run.yaml", *flags)[:2] == (0, "Step 125: run/torchport-125.ckpt\n")
    saved = torch.load("run/torchport-125.ckpt", weights_only=True)
    assert len(saved["torchport"]["random"]) == 2


@pytest.mark.parametrize(
    ("trainer", "ending"),
    [
        ("", "Step 30: plain-run/torchport-30.ckpt"),
        ("{max_steps: 1e1, enable_checkpointing: true}", "Step 10: plain-run/torchport-10.ckpt"),
        ("{max_steps: 2, enable_checkpointing: false}", "Step 2: no checkpoint"),
    ],
)
def test_trainer_sections_as_people_write_them(cli, folder, trainer, ending):
    lines = CONFIG.partition("trainer:")[0].splitlines()
    text = "\n".join(line for line in lines if "model_dir" not in line and "recipe" not in line)
    (folder / "plain.yaml").write_text(f"{text}\ntrainer: {trainer}")
    assert cli("fit", "-c", "plain.yaml") == (0, f"{ending}\n", "")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [("batch_size: 010", "base 8"), ("batch_size: 5, batch_size: 9", "twice")],
)
def test_flags_and_the_files_that_they_name_are_read_as_strictly(cli, folder, settings, cause):
    section = (
        f"{{class_path: torchport.runtime.NpzData, init_args: {{path: digits.npz, {settings}}}}}"
    )
    (folder / "data.yaml").write_text(section)
    for flag in (section, "data.yaml"):
        status, _, errors = cli("fit", "-c", "run.yaml", f"--data={flag}")
        assert (status, cause in errors) == (1, True), errors


OWN_CODE = """
import torch, torchport
from lightning import LightningDataModule

ROWS = [{"x": torch.ones(2) * i, "y": torch.ones(1)} for i in range(8)]

class Rows(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(ROWS, 2)

class Pairs(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader([(r["x"], r["y"]) for r in ROWS], 2)

class Edflow(torchport.trainers.BaseTrainer):
    def make_losses(self, batch):
        return {"weight": (self.model(batch["x"]) - batch["y"]).square().mean()}

class Base(torchport.BaseModel):
    input_spec = {"x": {"shape": [None, 2], "type": torch.float32}}
    def __init__(self, rate: float):
        super().__init__({"training": ROWS}, batch_size=2, learning_rate=rate)
    def _build(self, **config):
        self.layer = torch.nn.Linear(2, 1)
    def _model(self, inputs, mode, **config):
        return {"y": self.layer(inputs["x"])}
    def _loss(self, outputs, inputs, **config):
        return (outputs["y"] - inputs["y"]).square().mean()
    def _metrics(self, outputs, inputs, **config):
        return {}

class Keras(torchport.Model):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.compile(optimizer="adam", loss="mse")
    def forward(self, x):
        return self.layer(x)
"""
LINEAR = "{class_path: torch.nn.Linear, init_args: {in_features: 2, out_features: 1}}"


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (
            "model: {class_path: own_code.Edflow, init_args: "
            f"{{config: {{lr: 0.1, num_steps: 6}}, model: {LINEAR}}}}}\ndata: own_code.Rows",
            6,
        ),
        ("model: {class_path: own_code.Base, init_args: {rate: 0.1}}\ntrainer: {max_steps: 5}", 5),
        ("model: own_code.Keras\ndata: own_code.Pairs\ntrainer: {max_epochs: 2}", 8),
    ],
)
def test_it_trains_the_other_front_ends_and_a_second_call_adds_nothing(cli, folder, text, step):
    (folder / "own_code.py").write_text(OWN_CODE)
    (folder / "own.yaml").write_text(text)
    for _ in range(2):
        status, out, err = cli("fit", "--config", "own.yaml")
        assert (status, out.splitlines()[-1:]) == (
            0,
            [f"Step {step}: own-run/torchport-{step}.ckpt"],
        ), err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("metrics:", "metricz:", "metricz"),
        ("path: digits.npz", "path: absent.npz", "absent.npz"),
        (
            "save_checkpoints_steps",
            "save_checkpoint_steps",
            "Did you mean 'save_checkpoints_steps'",
        ),
        ("max_steps: 125", "max_steps: [", "run.yaml:"),
        ("run/recipe.yaml", "run/none.yaml", "none.yaml"),
    ],
)
def test_a_bad_configuration_is_one_message(cli, folder, old, new, message):
    (folder / "run.yaml").write_text(CONFIG.replace(old, new))
    status, out, err = cli("fit", "--config", "run.yaml")
    assert (status, out) == (1, "")
    assert err.startswith("error: ")
    assert message in err
    assert not list(folder.glob("run/torchport-*"))
