"""Ensemblers, strategies and the ensemble as a module."""

import copy
import io
from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.adanet.searches import (
    HELD_OUT,
    SGD,
    Built,
    Net,
    X,
    Y,
    always,
    batches,
    dnn,
    logits_of,
    optimizer,
    search,
)
from torchport import adanet, array_input_fn
from torchport_compat.errors import ConfigError

Weighted = adanet.ComplexityRegularizedEnsembler


def weights(ensemble):
    return [float(each.weight) for each in ensemble.weighted_subnetworks]


def test_one_step_trains_both_from_the_same_logits_and_counts_the_penalty_once():
    layer = nn.Linear(6, 3)
    logits = layer(X[:16])
    weight = torch.ones((), requires_grad=True)
    adanet_loss = (
        F.cross_entropy(weight * logits.detach(), Y[:16]) + (0.1 * 4 + 0.05) * weight.abs()
    )
    (adanet_loss + F.cross_entropy(logits, Y[:16])).backward()
    expected_layer = layer.weight.detach() - 0.5 * layer.weight.grad
    layer.zero_grad()

    ensembler = Weighted(SGD, adanet_lambda=0.1, adanet_beta=0.05)
    estimator = search(None, always(Built("a", lambda: Net(layer, 4.0))), ensemblers=[ensembler])
    estimator.train(batches(), steps=1)
    assert weights(estimator.ensemble()) == pytest.approx([1 - 0.5 * weight.grad.item()])
    assert [*estimator.module.moving_averages().values()] == pytest.approx([adanet_loss.item()])
    torch.testing.assert_close(layer.weight, expected_layer)


def test_without_an_optimizer_scalar_weights_stay_at_one_over_n():
    estimator = search(generator=dnn(learn_mixture_weights=False), force_grow=True)
    for members in (1, 2, 3):
        estimator.train(batches(), steps=4)
        assert weights(estimator.ensemble()) == pytest.approx([1 / members] * members)


def test_matrix_weights_start_at_zero_and_have_a_row_for_each_unit_of_the_last_layer():
    generator = dnn(learn_mixture_weights=False, initial_num_layers=1)
    estimator = search(None, generator, mixture_weight_type="matrix").train(batches(), steps=1)
    assert torch.equal(estimator.ensemble().weighted_subnetworks[0].weight, torch.zeros(5, 3))


def test_an_initializer_fills_each_members_weight():
    generator = dnn(learn_mixture_weights=False)
    estimator = search(None, generator, mixture_weight_initializer=nn.init.ones_, force_grow=True)
    assert weights(estimator.train(batches(), steps=5).ensemble()) == [1, 1]


@pytest.mark.parametrize("learn", [False, True])
def test_the_ensemblers_optimizer_is_not_overridden_by_simple_dnn(learn):
    generator = dnn(optimizer("GradientDescentOptimizer", 0.0), learn_mixture_weights=learn)
    estimator = search(None, generator, ensemblers=[Weighted(SGD)]).train(batches(), steps=1)
    assert weights(estimator.ensemble()) != [1]


def test_simple_dnn_offers_the_last_members_depth_and_one_more():
    estimator = search(generator=dnn(initial_num_layers=2), force_grow=True)
    depth = estimator.train(batches(), steps=4).ensemble().subnetworks[-1].shared["num_layers"]
    offered = estimator.train(batches(), steps=1).module.subnetworks.values()
    assert [(each.name, each.complexity) for each in offered] == [
        (f"{n}_layer_dnn", pytest.approx(n**0.5)) for n in (depth, depth + 1)
    ]


def test_input_widths_come_from_the_data_and_example_weights_are_not_inputs():
    features = {"image": X.view(-1, 2, 3), "count": Y, "w": torch.rand(96)}
    estimator = search(head=adanet.MultiClassHead(3, "w"))
    estimator.train(array_input_fn(features, Y, batch_size=16), steps=2)
    assert estimator.ensemble().subnetworks[0].module.layers[0].in_features == 7
    del features["w"]
    assert len(list(estimator.predict([features]))) == 96


def test_the_mean_ensembler_averages_earlier_members_too():
    ensembler = adanet.MeanEnsembler(add_mean_last_layer_predictions=True)
    estimator = search(None, always(Built("a")), ensemblers=[ensembler], force_grow=True)
    members = estimator.train(batches(), steps=12).ensemble().subnetworks
    expected = sum(each.module(X[HELD_OUT]).logits for each in members).detach() / 3
    np.testing.assert_allclose(logits_of(estimator), expected, atol=1e-6)
    np.testing.assert_allclose(logits_of(estimator, "mean_last_layer"), expected, atol=1e-6)


def test_every_strategy_meets_every_ensembler_and_each_member_runs_once_a_batch():
    runs = Counter()

    class Counted(Net):
        def forward(self, features):
            runs[self] += 1
            return super().forward(features)

    estimator = search(
        generator=always(*(Built(name, lambda: Counted(nn.Linear(6, 3))) for name in "ab")),
        ensemblers=[Weighted(SGD, name="w"), adanet.MeanEnsembler()],
        ensemble_strategies=[adanet.GrowStrategy(), adanet.SoloStrategy(), adanet.AllStrategy()],
    )
    previous, *new = estimator.train(batches(), steps=5).module.candidates
    old = [member.key for member in previous.subnetworks]
    groups = {
        "a_grow": [*old, "t1_a"],
        "b_grow": [*old, "t1_b"],
        "a_solo": ["t1_a"],
        "b_solo": ["t1_b"],
        "all": [*old, "t1_a", "t1_b"],
    }
    assert [(each.name, [member.key for member in each.subnetworks]) for each in new] == [
        (f"t1_{name}_{mixer}", keys) for mixer in ("w", "mean") for name, keys in groups.items()
    ]
    runs.clear()
    estimator.train(batches(), steps=3)
    assert list(runs.values()) == [3] * (len(old) + 2)


@pytest.mark.parametrize("replicate", [False, True])
def test_earlier_members_are_frozen_and_run_in_the_mode_asked_for(replicate):
    def make():
        return Net(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))

    estimator = search(None, always(Built("a", make)), replicate_ensemble_in_training=replicate)
    before = estimator.train(batches(), steps=4).ensemble().subnetworks[0].state_dict()
    member = estimator.train(batches(), steps=1).module.frozen["t0_a"]
    modes = []
    member.module.register_forward_hook(lambda module, *_: modes.append(module.training))
    estimator.train(batches(), steps=2).evaluate(batches(HELD_OUT), steps=1)
    assert modes == [replicate, replicate, False]
    torch.testing.assert_close(member.state_dict(), before, rtol=0, atol=0)


class Stacked(nn.Module):
    """Reads the hidden layer of the member before it. Its complexity depends on its weights."""

    def __init__(self):
        super().__init__()
        self.hidden, self.output = nn.LazyLinear(4), nn.Linear(4, 3)

    def forward(self, features, previous_subnetworks):
        x = previous_subnetworks[-1].shared if previous_subnetworks else features
        hidden = self.hidden(x).tanh()
        return adanet.Subnetwork(hidden, self.output(hidden), self.output.weight.norm(), hidden)


def test_a_subnetwork_may_build_on_members_that_are_no_longer_mixed(tmp_path):
    options = {"ensemble_strategies": [adanet.SoloStrategy()], "force_grow": True}
    settings = tmp_path, always(Built("s", Stacked))
    search(*settings, adanet_lambda=0.5, **options).train(batches(), steps=12)
    estimator = search(*settings, adanet_lambda=0.5, **options)
    ensemble = estimator.ensemble()
    assert [member.key for member in ensemble.subnetworks] == ["t2_s"]
    x = X[HELD_OUT]
    for member in ensemble.members.values():
        x = member.module.hidden(x).tanh()
    np.testing.assert_allclose(logits_of(estimator), member.module.output(x).detach(), atol=1e-6)
    metrics = estimator.evaluate(batches(HELD_OUT))
    penalty = 0.5 * member.module.output.weight.norm().item()
    assert metrics["adanet_loss"] - metrics["loss"] == pytest.approx(penalty, abs=1e-5)


def test_the_final_ensemble_is_a_plain_module_and_exports(tmp_path):
    search(tmp_path, dnn(dropout=0.5), force_grow=True).train(batches(), steps=12)
    estimator = search(tmp_path, dnn(dropout=0.5), force_grow=True)
    stream = io.BytesIO()
    torch.save(estimator.ensemble(), stream)
    ensemble = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    assert not any("lightning" in str(type(each).__mro__) for each in ensemble.modules())
    logits = ensemble(X[HELD_OUT])
    np.testing.assert_array_equal(logits.detach(), logits_of(estimator))
    logits.sum().backward()
    assert all(each.grad is not None for each in ensemble.parameters())

    session = onnxruntime.InferenceSession(estimator.export(tmp_path / "e.onnx", (X[:4],)).path)
    exported, ids = session.run(["logits", "class_ids"], {"features": X[HELD_OUT].numpy()})
    np.testing.assert_allclose(exported, logits.detach(), atol=1e-5)
    np.testing.assert_array_equal(ids, logits_of(estimator, "class_ids"))


def test_a_copy_of_an_earlier_member_trains_and_its_own_penalty_counts():
    class Refining(Built):
        def build_subnetwork(self, features, logits_dimension, previous):
            return copy.deepcopy(previous.subnetworks[-1].module) if previous else self.make()

        def build_subnetwork_loss(self, loss, module, subnetwork, labels):
            return 0 * loss + module.body.weight.square().sum() / 2

    estimator = search(None, always(Refining("a")), steps=1, force_grow=True)
    first, second = estimator.train(batches(), steps=2).ensemble().subnetworks
    torch.testing.assert_close(second.module.body.weight, first.module.body.weight / 2)


SHARED = nn.Linear(6, 3)


@pytest.mark.parametrize(
    ("builders", "message"),
    [
        ([Built("a"), Built("a")], "Two subnetworks are called"),
        ([Built(name, lambda: Net(SHARED)) for name in "ab"], "shares weights"),
        ([Built("a", lambda: nn.Linear(6, 3))], "must return adanet.Subnetwork"),
        ([Built("a", lambda: Net(nn.Linear(6, 2)))], "3 outputs"),
        ([Built("a", lambda: Net(nn.Linear(6, 3), torch.ones(2)))], "single number"),
    ],
)
def test_a_faulty_builder_is_named_before_training(builders, message):
    with pytest.raises(ConfigError, match=message):
        search(generator=always(*builders)).train(batches(), steps=1)
