"""`verify` replays training, stands the translation in for a recording, and knows its limits."""

import cProfile
import pstats
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchport
from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate.recordings import load, load_warned, recording
from torchport import optim
from torchport_compat.errors import ConfigError, TorchportWarning

TRAINING = Path(__file__).parents[1] / "fixtures/verify/training.npz"


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def replayed(penalty=0.05, frozen=None, steps=TRAINING):
    net = network()
    optimizer = optim.MomentumOptimizer(net.parameters(), 0.05, 0.9)
    with pytest.warns(TorchportWarning):
        load_warned(net, "regularized", optimizer=optimizer, compare=False)

    def train_step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(x), labels) + penalty * net[0].weight.square().sum()
        loss.backward()
        optim.clip_by_global_norm(net.parameters(), 0.5)
        if frozen:
            net.get_parameter(frozen).grad = None
        optimizer.step()
        return loss

    before, momentum = snapshot(net), optimizer.state[net[0].weight]["momentum"].clone()
    report = torchport.verify(net, steps, train_step=train_step, optimizer=optimizer)
    assert_same_weights(net, before)
    assert torch.equal(optimizer.state[net[0].weight]["momentum"], momentum)
    return report


def test_a_faithful_step_follows_the_curve():
    report = replayed()
    assert report.passed, report
    assert "8 steps of training" in str(report)
    assert "update" not in str(report)


def test_the_first_variable_whose_update_differs_is_named():
    report = replayed(frozen="2.weight")
    assert report.first_divergence.name == "step 2"
    assert "dense_1/kernel (2.weight in the module), at step 1" in report.cause
    assert "1 of 4 variables" in report.cause


def test_an_update_that_the_losses_do_not_show_yet_is_no_pass():
    arrays = dict(np.load(TRAINING))
    for key in (key for key in arrays if key.startswith("training/")):
        arrays[key] = arrays[key][: 2 if "/variable/" in key else 1]
    assert replayed(steps=arrays)
    report = replayed(frozen="2.weight", steps=arrays)
    assert (report.passed, report.first_divergence.kind) == (False, "update")
    assert "dense_1/kernel" in report.cause


def test_a_bias_that_adam_moves_by_rounding_is_not_blamed():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, 1e-3, 0.01), nn.Tanh(), nn.Linear(8, 2))
    optimizer = optim.AdamOptimizer(net.parameters(), 0.01, epsilon=1e-12)
    arrays = dict(np.load(TRAINING.with_name("training_norm.npz")))
    layers = {"0": "dense", "1": "batch_normalization", "3": "dense_1"}
    for name, parameter in net.named_parameters():
        path, leaf = name.split(".")
        parameter.data.copy_(torch.tensor(arrays.pop(f"start/{layers[path]}/{leaf}").T))

    def train_step(x, labels):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(net(x), labels)).backward()
        optimizer.step()
        return loss

    report = torchport.verify(net, arrays, train_step=train_step, optimizer=optimizer)
    assert report.passed, report
    assert "update to differ" not in str(report)


def test_a_wrong_loss_is_not_blamed_on_an_update():
    assert "before any update" in replayed(penalty=0).cause


def test_steps_are_never_passed_over_in_silence():
    load(net := network(), "regularized", compare=False)
    assert "not replayed" in str(torchport.verify(net, TRAINING))
    with pytest.raises(ConfigError, match="no steps to replay"):
        torchport.verify(net, {"x": np.ones((1, 4)), "y": np.ones((1, 2))}, train_step=print)


def test_the_command_trains_a_translated_run_by_the_engine(cli, tmp_path):
    torchport.translate(recording("regularized"), tmp_path / "port")
    model = ["--model", f"{tmp_path}/port/training.py:load"]
    status, out, err = cli("verify", tmp_path / "port/training.ckpt", TRAINING, *model)
    assert (status, "8 steps of training" in out) == (0, True), out + err


def test_the_report_holds_both_loss_curves_and_plots_them(tmp_path):
    report = replayed(penalty=0)
    theirs, ours = np.array(report.losses).T
    assert theirs.tolist() == np.load(TRAINING)["training/losses"].tolist()
    assert (ours < theirs).all()  # by the penalty
    report.plot(tmp_path / "losses.svg")
    assert "relative difference" in (tmp_path / "losses.svg").read_text()


def test_there_is_no_plot_without_training(cli, tmp_path):
    plot = tmp_path / "losses.png"
    model = ["--model", f"{__file__}:network"]
    status, _, err = cli("verify", recording("regularized"), TRAINING, *model, "--plot", plot)
    assert (status, "--train-op" in err) == (1, True)
    with pytest.raises(ConfigError, match="no losses to plot"):
        torchport.verify(network(), TRAINING).plot(plot)
    assert not plot.exists()


def test_a_graph_needs_no_recording(cli):
    status, out, _ = cli("verify", recording("regularized"), "--model", f"{__file__}:network")
    assert (status, "matches the graph's translation" in out) == (0, True)
    load(net := network(), "regularized", compare=False)
    net[1] = nn.Sigmoid()
    assert torchport.verify(net, recording("regularized")).first_divergence.name == "dense_1"


def test_the_command_translates_the_graph_once(cli):
    with cProfile.Profile() as profile:
        cli("verify", recording("regularized"), "--model", f"{__file__}:network")
    assert pstats.Stats(profile).get_stats_profile().func_profiles["translate_graph"].ncalls == "1"


def test_the_graph_may_lie_in_an_archive(tmp_path):
    with tarfile.open(tmp_path / "run.tar", "w") as archive:
        archive.add(recording("regularized"), "run")
    load(net := network(), "regularized", compare=False)
    assert torchport.verify(net, tmp_path / "run.tar").reference == "the graph's translation"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.extra = nn.Linear(2, 3), nn.Linear(2, 3)

    def forward(self, x):
        return self.main(x) + x[:, :1].trunc() * self.extra(x)


def test_parameters_with_no_effect_are_no_pass():
    net, small, large = Gated(), torch.full((1, 2), 0.5), torch.full((1, 2), 1.5)
    arrays = {"x": small, "y": net(small).detach()}
    report = torchport.verify(net, arrays)
    assert (report.passed, report.unused) == (False, ("extra.weight", "extra.bias"))
    assert torchport.verify(net, arrays, allow_unused=["extra"])
    assert torchport.verify(net, {"x": large, "y": net(large).detach()})


def test_rounding_is_not_blamed_while_an_output_is_far_off():
    x = np.float32([[0.5, 255, 255]])
    arrays = {"x": x, "0": x + np.float32([2e-4, 0, 0]), "y": x[:, ::-1]}
    report = torchport.verify(nn.Sequential(nn.Identity()), arrays)
    assert report.first_divergence.name == "y"
    assert "tolerance" not in report.cause


def test_two_inputs_for_one_parameter_are_explained():
    with pytest.raises(ConfigError, match="given a dictionary"):
        torchport.verify(nn.Tanh(), {"input/a": [1.0], "input/b": [1.0], "output/y": [1.0]})
