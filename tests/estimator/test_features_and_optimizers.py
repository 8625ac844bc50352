import pytest
import torch
from torch import nn

import torchport
from tests.helpers.weights import assert_same_weights
from torchport import Estimator, optim
from torchport_compat.errors import ConfigError

A, B = torch.tensor([[3.0], [5.0]]), torch.tensor([[1.0], [2.0]])


class Squares(torchport.EstimatorModule):
    def create_loss(self, net_outputs, labels):
        return (net_outputs - labels).square().mean()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))


def network(forward):
    return type("Network", (Scaled,), {"forward": forward})()


FORWARDS = {
    "by name": lambda self, b, a: (a - b) * self.scale,
    "optional": lambda self, a, c=None, b=0: (a - b) * self.scale,
    "keywords only": lambda self, *, a, b: (a - b) * self.scale,
    "any keywords": lambda self, **named: (named["a"] - named["b"]) * self.scale,
    "whole": lambda self, features: (features["a"] - features["b"]) * self.scale,
    "whole, named like a key": lambda self, a: (a["a"] - a["b"]) * self.scale,
    "whole, beside an option": lambda self, x, b=None: (x["a"] - x["b"]) * self.scale,
    "whole, through a wrapper": lambda self, *args, **_: (args[0]["a"] - args[0]["b"]) * self.scale,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_dictionary_reaches_forward_as_it_asks(name):
    features = {"id": torch.zeros(2), "a": A, "b": B}
    estimator = Estimator(
        Squares(network(FORWARDS[name]), optimizer=lambda p: torch.optim.SGD(p, 0.01))
    )
    assert estimator.evaluate([(features, torch.zeros(2, 1))])["loss"] == 6.5
    estimator.train([(features, torch.zeros(2, 1))])
    predicted = [each["net_outputs"].item() for each in estimator.predict([features])]
    assert predicted == pytest.approx([2 * 0.87, 3 * 0.87])


def test_spread_features_name_an_exports_inputs(tmp_path):
    estimator = Estimator(Squares(network(FORWARDS["by name"])))
    report = estimator.export(tmp_path / "m.onnx", lambda: [({"a": A, "b": B, "id": A}, B)])
    assert list(report.inputs) == ["b", "a"]


def test_deciding_by_a_dry_run_leaves_no_trace():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.calls = nn.Sequential(nn.LazyLinear(1), nn.BatchNorm1d(1)), 0

        def forward(self, a):
            self.calls += 1
            return self.layers(a) + torch.rand(())

    modules = []
    for features in (A, {"a": A}):
        torch.manual_seed(0)
        modules.append(
            Estimator(Squares(Noisy()), None, {"seed": 0}).train([(features, B)], steps=2).module
        )
    assert_same_weights(*modules)


def test_features_that_fit_no_parameter_are_named():
    with pytest.raises(ConfigError, match=r"features are \['a', 'c'\].*takes \['b', 'a'\]"):
        Estimator(Squares(network(FORWARDS["by name"]))).train([({"a": A, "c": B}, B)])


def wide_and_deep(as_dictionary=False):
    torch.manual_seed(0)
    net = nn.Linear(1, 1)

    def make(_):
        both = [optim.AdagradOptimizer([net.weight], 0.1), optim.FtrlOptimizer([net.bias], 0.1)]
        return dict(zip(["dnn", "linear"], both, strict=True)) if as_dictionary else both

    return Squares(net, optimizer=make)


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_several_optimizers_share_the_loss_and_the_step_and_resume(as_dictionary, tmp_path):
    by_hand = wide_and_deep()
    optimizers = by_hand.optimizer(None)
    for _ in range(4):
        by_hand.zero_grad()
        by_hand.create_loss(by_hand(A), B).backward()
        for optimizer in optimizers:
            optimizer.step()
    for stop in (2, 4):
        run = Estimator(wide_and_deep(as_dictionary), tmp_path).train([(A, B)], max_steps=stop)
    assert run.module.global_step == 4
    assert_same_weights(run.module, by_hand, atol=1e-7)


@pytest.mark.parametrize("made", [None, [], ["adam"]])
def test_what_is_no_optimizer_is_refused(made):
    with pytest.raises(ConfigError, match="a list or a dictionary of at least one"):
        Estimator(Squares(nn.Linear(1, 1), optimizer=lambda _: made)).train([(A, B)])
