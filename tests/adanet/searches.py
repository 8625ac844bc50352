"""The searches that `tools/record/ensemble_search.py` ran on the original, and small helpers."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torchport
from tests.helpers.weights import assert_same_weights
from torchport import adanet

FIXTURES = Path(__file__).parents[1] / "fixtures/adanet"
BATCH, STEPS, PAUSE = 16, 12, 32
TRAIN, HELD_OUT = slice(0, 64), slice(64, 96)

with np.load(FIXTURES / "data.npz") as _data:
    X, Y, TARGET = (torch.from_numpy(_data[key]) for key in ("x", "y", "target"))
TWO_LABELS = {"kind": Y, "size": TARGET}


def batches(rows=TRAIN, labels=Y, batch_size=BATCH, **options):
    chosen = {k: v[rows] for k, v in labels.items()} if isinstance(labels, dict) else labels[rows]
    return torchport.array_input_fn(X[rows], chosen, batch_size=batch_size, **options)


def optimizer(name, learning_rate, **settings):
    return partial(torchport.optim.create, name, learning_rate=learning_rate, **settings)


SGD = optimizer("GradientDescentOptimizer", 0.5)
ADAM = optimizer("AdamOptimizer", 0.08)


def dnn(make_optimizer=ADAM, **options):
    settings = {"layer_size": 5, "learn_mixture_weights": True, "seed": 1, **options}
    return adanet.simple_dnn.Generator(optimizer=make_optimizer, **settings)


def search(folder=None, generator=None, steps=4, kind=adanet.Estimator, **options):
    options = {"head": adanet.MultiClassHead(3), "verbose": False, **options}
    return kind(
        subnetwork_generator=generator or dnn(),
        max_iteration_steps=steps,
        model_dir=folder,
        **options,
    )


def assert_same_ensemble(one, other, atol=0.0):
    first, second = one.ensemble(), other.ensemble()
    assert first.name == second.name
    assert_same_weights(first, second, atol=atol)


def logits_of(estimator, key="logits"):
    return np.stack([row[key] for row in estimator.predict([X[HELD_OUT]])])


class Net(nn.Module):
    """Any module as a subnetwork."""

    def __init__(self, body, complexity=1.0):
        super().__init__()
        self.body, self.complexity = body, complexity

    def forward(self, features):
        logits = self.body(features)
        return adanet.Subnetwork(logits, logits, self.complexity)


class Built(adanet.Builder):
    """A builder from a function that makes the module."""

    name = ""

    def __init__(self, name, make=lambda: Net(nn.Linear(6, 3)), make_optimizer=SGD):
        self.name, self.make, self.make_optimizer = name, make, make_optimizer

    def build_subnetwork(self, features, logits_dimension, previous_ensemble):
        return self.make()

    def build_subnetwork_optimizer(self, parameters):
        return self.make_optimizer and self.make_optimizer(parameters)


def always(*builders):
    return adanet.SimpleGenerator(builders)


class TwoHeadNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.hidden = nn.Linear(6, width)
        self.kind, self.size = nn.Linear(width, 3), nn.Linear(width, 2)

    def forward(self, features):
        hidden = self.hidden(features).tanh()
        logits = {"kind": self.kind(hidden), "size": self.size(hidden)}
        return adanet.Subnetwork(hidden, logits, float(hidden.shape[1]))


class TwoHeads(Built):
    def __init__(self, width):
        momentum = optimizer("MomentumOptimizer", 0.1, momentum=0.5)
        super().__init__(f"width_{width}", partial(TwoHeadNet, width), momentum)
        self.width = width

    def build_subnetwork_report(self):
        attributes = {"kind": "dense", "scale": torch.tensor(0.5)}
        return adanet.Report({"width": self.width, "deep": False}, attributes)


class Widening(adanet.Generator):
    def generate_candidates(self, previous, iteration_number, previous_reports, all_reports):
        width = max([report.hparams.get("width", 0) for report in all_reports] + [3])
        return [TwoHeads(width + 1), TwoHeads(width + 2)]


def recorded_settings(name):
    """The arguments of `search` for a recorded search, and its labels."""
    common = {"steps": STEPS, "adanet_lambda": 0.004, "adanet_beta": 0.001}
    if name == "scalar":
        return {**common, "generator": dnn(), "use_bias": True}, Y
    common |= {"mixture_weight_type": name, "warm_start_mixture_weights": True}
    if name == "matrix":
        return {**common, "generator": dnn(SGD)}, Y
    if name == "vector":
        generator = dnn(optimizer("MomentumOptimizer", 0.1, momentum=0.9))
        choice = {"force_grow": True, "evaluator": adanet.Evaluator(batches(HELD_OUT))}
        return {**common, **choice, "generator": generator, "use_bias": True}, Y
    heads = [adanet.MultiClassHead(3, name="kind"), adanet.RegressionHead(2, name="size")]
    momentum = optimizer("MomentumOptimizer", 0.05, momentum=0.5)
    return {
        "steps": STEPS,
        "head": adanet.MultiHead(heads, [1.0, 0.5]),
        "generator": Widening(),
        "ensemblers": [adanet.ComplexityRegularizedEnsembler(momentum, "vector", use_bias=True)],
        "ensemble_strategies": [adanet.SoloStrategy(), adanet.AllStrategy()],
        "report_materializer": adanet.ReportMaterializer(batches(HELD_OUT, TWO_LABELS)),
    }, TWO_LABELS


def assert_iteration_matches(iteration, recorded):
    """Every candidate's moving average, mixture weights and bias, within 1e-4 of the original's."""
    close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
    prefix = f"end/adanet/iteration_{iteration.number}/"
    averages = iteration.moving_averages()
    assert len(averages) == sum(key.startswith(prefix + "candidate_") for key in recorded)
    for ensemble in iteration.candidates:
        close(averages[ensemble.name], recorded[f"{prefix}candidate_{ensemble.name}/adanet_loss"])
        scope = f"end/adanet/iteration_{ensemble.iteration_number}/ensemble_{ensemble.name}"
        for suffix, part in zip(["", "_1"], ensemble.mixture.parts, strict=False):
            close(part.bias.detach(), recorded[f"{scope}/bias{suffix}"])
            for index, weight in enumerate(part.member_weights()):
                name = f"{scope}/weighted_subnetwork_{index}/logits{suffix}/mixture_weight"
                assert weight.shape == recorded[name].shape
                close(weight, recorded[name])
