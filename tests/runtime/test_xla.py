"""The runtime on XLA, beyond what the contract test holds each front end to."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import torchport
from tests.contract.entries.estimator import ENTRIES
from tests.contract.entry import BATCH, CLASSES, FEATURES
from tests.contract.xla_work import ROWS, Work
from tests.helpers.weights import assert_same_weights, weights
from tests.trainers import ports
from torchport import adanet
from torchport.demo import DigitsNet, copy_run, load_digits
from torchport.runtime import StepCallback, XLAAccelerator
from torchport_compat.errors import ConfigError

pytestmark = pytest.mark.xla

(ENTRY,) = ENTRIES


def trained(make_net, accelerator, hooks=(), settings=(), **options):
    torch.manual_seed(0)
    module = torchport.ClassificationEstimatorModule(make_net(), **options)
    config = torchport.RunConfig(accelerator=accelerator, seed=1, **dict(settings))
    estimator = torchport.Estimator(module, None, config)
    for stop in [2, 8]:
        estimator.train(ENTRY.input_fn(rows=ROWS), max_steps=stop, hooks=hooks)
    return module


def test_a_pruned_tensorflow_run_carries_on_as_it_does_on_the_cpu(tmp_path):
    def carry_on(accelerator):
        run, (x, y) = copy_run(tmp_path / accelerator), load_digits()
        module = torchport.ClassificationEstimatorModule(
            DigitsNet(),
            recipe_path=run / "recipe.yaml",
            keep_learning_rate=True,
            optimizer="MomentumOptimizer",
            optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
        )
        estimator = torchport.Estimator(module, run, {"accelerator": accelerator, "seed": 1})
        estimator.train(torchport.array_input_fn(x[:1500, None], y[:1500], batch_size=50), steps=32)
        return weights(module)

    on_xla, on_cpu = carry_on("xla"), carry_on("cpu")
    assert_same_weights(on_xla, on_cpu, atol=1e-5)
    assert all(torch.equal(on_xla[name] == 0, weight == 0) for name, weight in on_cpu.items())


def test_a_stock_trainer_takes_up_tensorflows_runs_on_the_device(tmp_path):
    def carry_on(accelerator):
        torch.manual_seed(0)
        edflow = ports.make("base", ports.Model(), num_steps=23)
        edflow.initialize(ports.FOLDER / "base")
        ports.fit(edflow, accelerator=accelerator())
        estimator = torchport.ClassificationEstimatorModule(DigitsNet(), checkpoint_path=run)
        ports.fit(estimator, [digits], accelerator=accelerator(), max_epochs=1)
        return weights(edflow), weights(estimator)

    run, (x, y) = copy_run(tmp_path / "run"), load_digits()
    digits = (x[:50, None], y[:50])
    assert_same_weights(carry_on(XLAAccelerator), carry_on(lambda: "cpu"), atol=1e-5)


def test_a_stateful_model_fits_with_validation_and_predicts_afterwards():
    class Net(torchport.Model):
        def __init__(self):
            super().__init__()
            self.rnn = torchport.nn.RNN(torchport.nn.GRUCell(3, CLASSES), stateful=True)

        def forward(self, x):
            return self.rnn(x.reshape(-1, 2, 3)).softmax(-1)

    def fit(accelerator):
        torch.manual_seed(0)
        model, (x, y) = Net(), ENTRY.examples(2 * BATCH)
        model.compile("sgd", "sce", metrics=["acc"], session_cfg={"accelerator": accelerator})
        history = model.fit(x, y, BATCH, epochs=2, validation_data=(x, y))
        return dict(history), model.predict(x, BATCH), model(x[:BATCH]).detach()

    assert_same_weights(fit("xla"), fit("cpu"), atol=1e-5)


def test_tied_weights_and_batch_norm_survive_the_moves_between_devices():
    def make_net():
        first, second = (nn.Linear(FEATURES, FEATURES, bias=False) for _ in range(2))
        second.weight = first.weight
        norm = torchport.nn.BatchNorm1d(FEATURES)
        return nn.Sequential(first, norm, nn.Tanh(), second, nn.Linear(FEATURES, CLASSES))

    work = Work()
    on_xla, on_cpu = trained(make_net, "xla", [work]), trained(make_net, "cpu")
    assert on_xla.get_network()[0].weight is on_xla.get_network()[3].weight
    assert_same_weights(on_xla.state_dict(), on_cpu.state_dict(), atol=1e-5)
    assert work.steps[7] == (0, 1, 0)


def test_torchs_own_adam_follows_a_schedule_in_one_graph():
    options = {"optimizer": "Adam", "optimizer_params": {"learning_rate": lambda n: 0.1 / (n + 3)}}
    net, work = partial(nn.Linear, FEATURES, CLASSES), Work()
    on_xla, on_cpu = trained(net, "xla", [work], **options), trained(net, "cpu", **options)
    assert_same_weights(weights(on_xla), weights(on_cpu), atol=1e-5)
    assert [work.steps[step] for step in (5, 6, 7)] == [(0, 1, 0)] * 3


def test_convolutions_and_recurrent_layers_stay_on_the_device():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = torchport.nn.Conv1d(1, 2, 3, stride=2, padding="same")
            self.pool = torchport.nn.AvgPool1d(2, stride=2, padding="same")
            self.rnn = torchport.nn.RNN(torchport.nn.LSTMCell(2, CLASSES))

        def forward(self, x):
            return self.rnn(self.pool(self.conv(x[:, None])).transpose(1, 2))

    work = Work()
    assert_same_weights(
        weights(trained(Net, "xla", [work])), weights(trained(Net, "cpu")), atol=1e-5
    )
    assert work.steps[7] == (0, 1, 0)


def test_a_stock_gru_trains_on_xla_and_then_exports(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, CLASSES, batch_first=True)

        def forward(self, x):
            return self.gru(x.reshape(-1, 2, 3))[0][:, -1]

    XLAAccelerator()  # imports torch-xla, which has an nn.GRU of its own
    on_xla = trained(Net, "xla")
    assert_same_weights(weights(on_xla), weights(trained(Net, "cpu")), atol=1e-5)
    assert on_xla.export(tmp_path / "gru.onnx", (torch.ones(2, FEATURES),)).difference < 1e-5


def test_dropout_differs_by_step_and_by_seed():
    def masks(seed):
        module, seen = ENTRY.module(0.5), []
        run = torchport.Estimator(module, None, {"accelerator": "xla", "seed": seed})
        run.module.get_network()[2].register_forward_hook(lambda *call: seen.append(call[2] == 0))
        run.train(ENTRY.input_fn(), steps=2)
        return [str(mask.tolist()) for mask in seen]

    assert masks(1) == masks(1)
    assert len({*masks(1), *masks(2)}) == 4


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    class Watch(StepCallback):
        dtypes = set()

        def on_train_start(self, trainer, module):
            module.get_network().register_forward_hook(lambda *call: self.dtypes.add(call[2].dtype))

    net = partial(nn.Linear, FEATURES, CLASSES)
    mixed = trained(net, "xla", [Watch()], {"precision": "bf16-mixed"})
    assert Watch.dtypes == {torch.bfloat16}
    assert_same_weights(weights(mixed), weights(trained(net, "cpu")), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"precision": "16-true"}, "'32-true' or 'bf16-mixed'"),
        ({"devices": 2}, "CPU_NUM_DEVICES=2"),
        ({"num_nodes": 2}, "TPU v4"),
        ({"strategy": "ddp"}, "'auto' or 'spmd'"),
    ],
)
def test_what_xla_cannot_do_is_refused(settings, message):
    ENTRY.open(accelerator="xla").evaluate(ENTRY.input_fn(rows=BATCH))  # XLA has now started
    with pytest.raises(ConfigError, match=message):
        ENTRY.open(accelerator="xla", **settings).train(ENTRY.input_fn(), steps=1)


def test_adanets_tpu_estimator_finds_the_ensemble_that_the_cpu_finds(tmp_path):
    def input_fn(params):
        return ENTRY.input_fn(params["batch_size"], rows=ROWS)()

    def search(use_tpu, hooks=()):
        torch.manual_seed(0)
        optimizer = partial(torchport.optim.create, "GradientDescentOptimizer", learning_rate=0.1)
        estimator = adanet.TPUEstimator(
            adanet.MultiClassHead(CLASSES),
            adanet.simple_dnn.Generator(optimizer=optimizer, layer_size=4),
            4,
            use_tpu=use_tpu,
            train_batch_size=BATCH,
            evaluator=adanet.Evaluator(input_fn),
            model_dir=tmp_path / str(use_tpu),
            config={"seed": 1},
            verbose=False,
        )
        estimator.train(input_fn, max_steps=8, hooks=hooks)
        return estimator

    work = Work()
    on_xla, on_cpu = search(True, [work]), search(False)
    assert work.steps[7] == (0, 1, 0)
    assert_same_weights(weights(on_xla.module), weights(on_cpu.module), atol=1e-5)
    assert on_xla.evaluate(input_fn) == pytest.approx(on_cpu.evaluate(input_fn), abs=1e-5)


def test_ways_of_starting_xla_that_need_a_new_process(tmp_path):
    command = [sys.executable, "-m", "tests.runtime.xla_fresh_process", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
