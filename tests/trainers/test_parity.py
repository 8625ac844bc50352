"""The four trainers against what edflow 0.3.0 did."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

from tests.helpers.events import read_events
from tests.helpers.weights import assert_same_weights
from tests.trainers.ports import BATCHES, CASES, FOLDER, INDEX, Model, fit, make, recorded_weights
from torchport import trainers
from torchport.demo import load_digits
from torchport.runtime import Engine
from torchport.trainers.config import EdflowSettings
from torchport_compat import open_checkpoint


@pytest.mark.parametrize("case", CASES)
def test_reaches_edflows_weights_and_logs_in_40_steps(case, tmp_path):
    module = make(case, root=tmp_path)
    trainer = fit(module)

    assert module.global_step == trainer.global_step == 40
    assert_same_weights(module.model, recorded_weights(case, "last"), atol=1e-5)
    logged = read_events(tmp_path)
    for tag, expected in INDEX["logs"][case].items():
        ours = [[event.step, event.value] for event in logged.Scalars(tag.removesuffix("_1"))]
        if tag == "error":  # at step 0, edflow's races with the run-once operation
            ours[0][1] = expected[0][1]
        np.testing.assert_allclose(ours, expected, rtol=1e-5, err_msg=tag)


@pytest.mark.parametrize("case", CASES)
def test_reaches_them_through_an_engine_with_a_restart(case, tmp_path):
    Engine(make(case), tmp_path).train(lambda: BATCHES, steps=13)
    module = make(case, Model())
    Engine(module, tmp_path).train(lambda: BATCHES)
    assert module.global_step == 40
    assert_same_weights(module.model, recorded_weights(case, "last"), atol=1e-5)


def batches_after_checkpoint(case):
    """With `ckpt_freq`, edflow wrote model.ckpt-20 after step 20, and otherwise before it."""
    skipped = "ckpt_freq" in CASES[case][1]
    return BATCHES[skipped:] + BATCHES[:skipped]


@pytest.mark.parametrize("case", CASES)
def test_carries_on_from_edflows_checkpoint(case, tmp_path):
    module = make(case, Model(), tmp_path)
    module.initialize(FOLDER / case / "model.ckpt-20")
    fit(module, batches_after_checkpoint(case))
    assert module.global_step == 40
    assert_same_weights(module.model, recorded_weights(case, "last"), atol=1e-5)


@pytest.mark.parametrize("case", ["nested", "turns", "staged"])
def test_an_engine_carries_on_in_edflows_folder(case, tmp_path):
    shutil.copytree(FOLDER / case, tmp_path, dirs_exist_ok=True)
    module = make(case, Model())
    Engine(module, tmp_path).train(lambda: batches_after_checkpoint(case))
    assert_same_weights(module.model, recorded_weights(case, "last"), atol=1e-5)


@pytest.mark.parametrize(("start", "limit", "expected"), INDEX["intervals"])
def test_logs_at_edflows_steps(start, limit, expected):
    settings = EdflowSettings.read({"lr": 1, "start_log_freq": start, "log_freq": limit})
    assert [step for step in range(3001) if settings.logs_at(step)] == expected


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(64, 16), nn.Linear(16, 64)

    def forward(self, x):
        return self.decoder(self.encoder(x).tanh()).sigmoid()


class Alternating(trainers.ListTrainer):
    def make_losses(self, batch):
        error = self.model(batch["x"]) - batch["x"]
        return [{"model": error.square().mean()}, {"decoder": error.abs().mean()}]

    def get_learning_rate_multiplier(self, i):
        return [1.0, 0.5][i]


def test_a_real_run_resumes_with_both_optimizers_of_the_decoder(shared):
    run = shared / "reference/runs/edflow"
    module = Alternating(run / "config.yaml", Autoencoder())
    module.initialize(run)
    images = torch.from_numpy(load_digits()[0]).flatten(1)
    fit(module, [{"x": images[:50]}])  # which is at num_steps already

    recorded = np.load(run / "io.npz")
    reconstruction = module.model(torch.from_numpy(recorded["x"])).detach()
    np.testing.assert_allclose(reconstruction, recorded["reconstruction"], atol=1e-5)
    assert module.global_step == 120
    weight = module.model.decoder.weight
    expected = {"0/model": (59, "Adam", "Adam_1"), "1/decoder": (60, "Adam_2", "Adam_3")}
    with open_checkpoint(run) as checkpoint:
        for name, (updates, m, v) in expected.items():
            state = module.named_optimizers[name].state[weight]
            assert state["step"] == updates
            np.testing.assert_array_equal(state["m"].T, checkpoint[f"model/decoder/kernel/{m}"])
            np.testing.assert_array_equal(state["v"].T, checkpoint[f"model/decoder/kernel/{v}"])
