"""The estimators as users call them."""

import inspect
import json
import runpy

import numpy as np
import pytest
import torch
from lightning import Callback
from torch import nn

import torchport
from tests.adanet.searches import (
    HELD_OUT,
    SGD,
    Built,
    X,
    Y,
    always,
    assert_same_ensemble,
    batches,
    dnn,
    logits_of,
    search,
)
from tests.helpers.events import scalars
from torchport import adanet
from torchport_compat.errors import ConfigError, TorchportError, TorchportWarning


@pytest.mark.parametrize("method", ["train", "evaluate", "predict", "export", "latest_checkpoint"])
def test_its_calls_are_those_of_torchports_estimator(method):
    ours, theirs = (getattr(each, method) for each in (adanet.Estimator, torchport.Estimator))
    assert inspect.signature(ours) == inspect.signature(theirs)


def test_the_digits_example_learns(request, tmp_path):
    example = runpy.run_path(str(request.config.rootpath / "examples/adanet_digits.py"))
    assert example["search"](tmp_path, iterations=2, steps=150) > 0.8


def test_each_iteration_is_printed_written_and_logged(tmp_path, capsys):
    config = {"save_summary_steps": 3, "log_step_count_steps": 2}
    estimator = search(tmp_path, verbose=True, max_iterations=2, force_grow=True, config=config)
    assert estimator.train(batches()).module.global_step == 8
    assert estimator.train(batches(), steps=5).module.global_step == 8
    iteration, winner = estimator.module, estimator.ensemble()

    _, last = capsys.readouterr().out.split("Iteration 1 ended at step 8")
    rows = {line.split()[0]: line.split()[1:] for line in last.splitlines()[1:-1]}
    averages = iteration.moving_averages()
    assert {name: float(row[0]) for name, row in rows.items()} == pytest.approx(averages, abs=1e-6)
    assert [name for name, row in rows.items() if "winner" in row] == [winner.name]

    written = json.loads((tmp_path / "architecture-1.json").read_text())
    assert [each["builder_name"] for each in written["subnetworks"]] == [
        member.name for member in winner.subnetworks
    ]

    for name, average in averages.items():
        logged = scalars(tmp_path / "ensemble" / name)
        assert logged["adanet_loss/adanet/adanet_weighted_ensemble"][8] == pytest.approx(average)
    assert scalars(tmp_path / "subnetwork/t0_linear")["loss"].keys() == {1, 3, 4}
    run = scalars(tmp_path)
    assert run["loss"][8] == scalars(tmp_path / "ensemble" / winner.name)["loss"][8]
    assert run["global_step/sec"].keys() == {2, 4, 6, 8}
    accuracy = estimator.evaluate(batches(HELD_OUT))["accuracy"]
    assert scalars(tmp_path / "eval")[f"ensemble/{winner.name}/accuracy"] == {8: accuracy}


def test_a_builders_name_is_not_taken_for_a_path(tmp_path, capsys):
    search(tmp_path / "run", always(Built("../../lr 0.1\x1b")), verbose=True).train(batches())
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert [path.name for path in tmp_path.glob("run/subnetwork/*")] == ["t0_______lr_0_1_"]
    assert "../../lr 0.1\\x1b" in capsys.readouterr().out


@pytest.mark.parametrize("step", [4, 6])
def test_a_hook_ends_the_whole_search(step):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            trainer.should_stop |= module.global_step == step

    assert search().train(batches(), [Stop()], max_steps=20).module.global_step == step


def test_metric_fn_counts_every_example_once_and_predictions_agree():
    def metric_fn(features, labels, predictions):
        hits = predictions["class_ids"][:, 0] == labels
        return {"hits": hits, "first": features[:, 0].mean()}

    estimator = search(metric_fn=metric_fn).train(batches(), steps=6)
    metrics = estimator.evaluate(batches(HELD_OUT, batch_size=5))
    accuracy = np.mean(logits_of(estimator).argmax(1) == Y[HELD_OUT].numpy())
    assert (metrics["hits"], metrics["accuracy"]) == pytest.approx((accuracy, accuracy))
    assert metrics["first"] == pytest.approx(X[HELD_OUT, 0].mean().item())
    (batch,) = estimator.predict(iter([X]), "class_ids", yield_single_examples=False)
    assert {key: value.shape for key, value in batch.items()} == {"class_ids": (96, 1)}


def test_debug_names_the_feature_that_holds_a_nan():
    data = [({"x": X[:4]}, Y[:4]), ({"x": X[:4] / 0}, Y[:4])]
    with pytest.raises(TorchportError, match=r"NaN or infinity in features\['x'\]"):
        search(debug=True).train(data)
    with pytest.raises(TorchportError, match=r"features\['x'\]"):
        search(kind=adanet.TPUEstimator, use_tpu=False, debug=True).train(data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: search(steps=0), "max_iteration_steps"),
        (lambda: search(adanet_lamda=1), "Did you mean 'adanet_lambda'"),
        (lambda: search(adanet_beta=-1), "at least 0"),
        (lambda: search(mixture_weight_type="vectors"), "Did you mean"),
        (lambda: search(ensemblers=[adanet.MeanEnsembler()], use_bias=True), "no effect"),
        (lambda: search(ensemble_strategies=[adanet.GrowStrategy]), "instance of Strategy"),
        (lambda: search(metric_fn=lambda logits: {}), "features, labels, predictions"),
        (lambda: dnn(torch.optim.SGD([torch.ones(1)])), "function from parameters"),
        (lambda: search().train([X]), r"\(features, labels\)"),
        (lambda: search().train([(X, Y + 1)]), "from 0 to 2"),
        (lambda: search().train(batches(), steps=1, max_steps=1), "not both"),
        (lambda: search(metric_fn=lambda: {"loss": 1}).evaluate(batches()), "Rename"),
        (lambda: adanet.AutoEnsembleEstimator(adanet.BinaryClassHead(), [], 4), "at least one"),
        (lambda: search(kind=adanet.TPUEstimator), "needs train_batch_size"),
        (
            lambda: search(kind=adanet.TPUEstimator, train_batch_size=9, config={"devices": 2}),
            "multiple of the 2 shards",
        ),
    ],
)
def test_bad_settings_and_data_are_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_auto_ensemble_trains_copies_of_plain_modules(tmp_path):
    def make():
        torch.manual_seed(0)
        deep = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.Linear(8, 3))
        pool = {"linear": nn.Linear(6, 3), "deep": deep, "fixed": (nn.Linear(6, 3), None)}
        options = {"ensemble_strategies": [adanet.AllStrategy()], "force_grow": True}
        head = adanet.MultiClassHead(3)
        return pool, adanet.AutoEnsembleEstimator(
            head, pool, 10, optimizer=SGD, model_dir=tmp_path, **options
        )

    pool, estimator = make()
    estimator.train(batches(), steps=20)
    untouched, rebuilt = make()
    assert torch.equal(pool["linear"].weight, untouched["linear"].weight)
    members = rebuilt.ensemble().members
    assert list(members) == [f"t{n}_{name}" for n in (0, 1) for name in sorted(pool)]
    assert torch.equal(members["t1_fixed"].module.network.weight, pool["fixed"][0].weight)
    assert rebuilt.evaluate(batches(HELD_OUT))["accuracy"] > 0.7


def auto(pool, steps=4, **options):
    options = {"optimizer": SGD, "force_grow": True, "verbose": False, **options}
    return adanet.AutoEnsembleEstimator(adanet.MultiClassHead(3), pool, steps, **options)


def test_further_copies_of_a_module_start_afresh_apart_from_its_frozen_layers():
    module = nn.Sequential(nn.Linear(6, 5).requires_grad_(False), nn.Linear(5, 3))

    def starts(pool):
        estimator = auto(pool, optimizer=lambda weights: torch.optim.SGD(weights, lr=0))
        members = estimator.train(batches(), steps=12).ensemble().subnetworks
        return [member.module.network for member in members]

    first, second, third = starts([module])
    assert torch.equal(first[1].weight, module[1].weight)
    assert not torch.equal(second[1].weight, first[1].weight)
    assert not torch.equal(third[1].weight, second[1].weight)
    assert torch.equal(third[0].weight, module[0].weight)
    assert all(torch.equal(each[1].weight, module[1].weight) for each in starts(lambda _: [module]))


def test_a_pool_module_learns_with_its_regularizers():
    module = torchport.nn.Dense(6, 3, kernel_regularizer=torchport.nn.L2(0.25))
    (member,) = auto([module]).train(batches(), steps=1).ensemble().subnetworks
    loss = nn.functional.cross_entropy(module(X[:16]), Y[:16].long())
    (loss + torchport.nn.regularization_loss(module)).backward()
    expected = module.weight - 0.5 * module.weight.grad
    torch.testing.assert_close(member.module.network.weight, expected)


def test_a_module_that_works_in_place_leaves_the_features_of_the_others_alone():
    plain, spoiler = nn.Linear(6, 3), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 3))
    alone = auto({"plain": plain}).train(batches(), steps=4).module.moving_averages()
    both = auto({"in_place": spoiler, "plain": plain}).train(batches(), steps=4).module
    name = "t0_plain_grow_complexity_regularized"
    assert both.moving_averages()[name] == pytest.approx(alone[name], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_label_out_of_range_is_refused_in_any_batch(dtype):
    ones = torch.ones(len(X), dtype=dtype)
    with pytest.raises(ConfigError, match="from 0 to 1, but one is 2"):
        search(head=adanet.BinaryClassHead()).train([(X, ones), (X, ones + 1)])


def test_evaluating_an_empty_folder_warns(tmp_path):
    with pytest.warns(TorchportWarning, match="holds no checkpoint"):
        search(tmp_path).evaluate(batches())


def test_evaluating_needs_not_the_optimizer_that_trained(tmp_path):
    expected = search(tmp_path).train(batches(), steps=6).evaluate(batches())
    other = dnn(lambda weights: torch.optim.SGD(weights, lr=0.1))
    assert search(tmp_path, other).evaluate(batches()) == expected


def test_a_pool_may_be_a_function_and_its_outputs_may_need_picking():
    class Pair(nn.Linear):
        def forward(self, x):
            return x, super().forward(x)

    estimator = adanet.AutoEnsembleEstimator(
        adanet.MultiClassHead(3),
        lambda iteration_number: [Pair(6, 3) for _ in range(iteration_number + 1)],
        2,
        logits_fn=lambda output: output[1],
        last_layer_fn=lambda output: output[0],
        mixture_weight_type="matrix",
    )
    iteration = estimator.train(batches(), steps=4).module
    assert list(iteration.subnetworks) == ["t1_Pair0", "t1_Pair1"]
    assert iteration.best.weighted_subnetworks[0].weight.shape == (6, 3)


def sized_input(rows, sizes):
    def input_fn(params):
        sizes.append(params["batch_size"])
        return batches(rows, batch_size=params["batch_size"])()

    return input_fn


def test_without_a_tpu_it_equals_estimator_and_needs_no_config():
    sizes = []
    tpu = search(kind=adanet.TPUEstimator, use_tpu=False, train_batch_size=16, eval_batch_size=8)
    tpu.train(sized_input(slice(64), sizes), steps=10)
    plain = search().train(batches(), steps=10)
    assert_same_ensemble(tpu, plain)
    assert tpu.evaluate(sized_input(HELD_OUT, sizes)) == plain.evaluate(
        batches(HELD_OUT, batch_size=8)
    )
    assert (sizes[0], sizes[-1]) == (16, 8)


def test_each_shard_gets_its_part_of_the_global_batch():
    sizes = []
    options = {"use_tpu": False, "train_batch_size": 16, "config": {"devices": 2}}
    sharded = search(kind=adanet.TPUEstimator, **options)
    sharded.train(sized_input(slice(64), sizes), steps=4)
    assert set(sizes) == {8}
    assert_same_ensemble(sharded, search().train(batches(), steps=4), atol=1e-5)
