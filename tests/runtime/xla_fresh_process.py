"""Checks that must begin before XLA has started: the launcher for TPUs, and then SPMD.

XLA's CPU runtime cannot run several replicas, so the launcher runs one. That exercises the fork,
the strategy, each collective and the way back, but no exchange between chips.
"""

import os
import signal
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
from torch import nn

import torchport
from tests.contract.entries.estimator import ENTRIES
from tests.contract.entries.models import Classifier
from tests.contract.entry import BATCH, CLASSES, FEATURES
from tests.contract.xla_work import ROWS, Work
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from torchport.runtime import Engine, NanLossError, SPMDStrategy, StepCallback, XLAAccelerator
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport.runtime.distributed.tpu_launcher import (
    call_in_processes,
)
from torchport.runtime.engine import evaluate_in_processes, train_in_processes
from torchport.runtime.steps.gradients import StepSum
from torchport.runtime.xla import devices

(ENTRY,) = ENTRIES


def check_training_in_a_replica(folder):
    class Terminate(StepCallback):
        def __init__(self):
            self.steps = []

        def on_step_end(self, trainer, module, step):
            self.steps.append(step)
            assert isinstance(trainer.strategy, lightning.pytorch.strategies.XLAStrategy)
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)

    data, recipe, hook = ENTRY.input_fn(rows=ROWS), ENTRY.recipe(), Terminate()
    engine = Engine(ENTRY.module(), folder, {"accelerator": "xla", "seed": 1})
    with pytest.raises(SystemExit, match="143"):
        train_in_processes(engine, data, [recipe, hook], max_steps=4)
    assert list(list_checkpoints(folder)) == [2]
    train_in_processes(engine, data, [recipe, hook], max_steps=4)
    assert hook.steps == [3, 4]

    on_cpu, cpu_recipe = ENTRY.open(), ENTRY.recipe()
    on_cpu.train(data, max_steps=4, hooks=[cpu_recipe])
    assert engine.module.global_step == 4
    assert_same_weights(weights(engine.module), weights(on_cpu.module), atol=1e-5)
    assert_same_weights(recipe.masks, cpu_recipe.masks)
    results = evaluate_in_processes(engine, data, [])
    assert results == pytest.approx(on_cpu.evaluate(data), abs=1e-5)
    assert engine.module.last_evaluation["loss"] == results["loss"]
    assert not devices.has_started()


def check_a_host_without_rank_zero(folder):
    def broadcast(rank=0):
        mask = torch.tensor([-torch.inf, 1.0], device="xla")
        with mock.patch("torch_xla.runtime.global_ordinal", return_value=rank):
            devices.copy_from_first_replica([mask])
        return mask.tolist()

    assert call_in_processes(broadcast) == [-torch.inf, 1]
    engine = Engine(ENTRY.module(), folder / "pod")
    # One replica stands for rank 4. What it adds to the sum is all that it gets back.
    join = devices.join_replicas
    with mock.patch.object(devices, "join_replicas", lambda *args: join(*args) + 4):
        assert call_in_processes(lambda: broadcast(4)) == [0, 0]
    assert not engine.save().exists()
    call_in_processes(broadcast)
    assert engine.save().exists()


def check_full_precision():
    def train():
        from torch_xla.backends import get_mat_mul_precision as precision

        module, seen = ENTRY.module(), []
        module.get_network().register_forward_hook(lambda *_: seen.append(precision()))
        Engine(module, config={"accelerator": "xla"}).train(ENTRY.input_fn(rows=ROWS), steps=1)
        return seen[-1], precision()

    assert call_in_processes(train) == ("highest", "default")


def check_collectives_and_errors():
    def exchange():
        values, mean = torch.tensor([1.0, 3.0], device="xla"), torchport.metrics.Mean().to("xla")
        devices.copy_from_first_replica([values])
        devices.connect_metrics([mean])
        mean.update(devices.sum_replicas(values))
        return mean.compute().item(), devices.gather_replicas(Path("run"))

    def average():
        weight, total = torch.zeros(2, device="xla"), StepSum()
        for value, examples in [(1.0, 3), (5.0, 1)]:
            total.add({"a": {weight: weight + value}}, {"a": weight.sum() + value}, examples)
        gradients, losses = total.over_ranks({"a": [weight]}, devices.sum_replicas)
        return gradients["a"][weight].tolist(), losses["a"].item()

    def diverge():
        raise NanLossError("The loss is NaN")

    assert call_in_processes(exchange) == (2.0, [Path("run")])
    assert call_in_processes(average) == ([2.0, 2.0], 2.0)
    with pytest.raises(NanLossError) as caught:
        call_in_processes(diverge)
    assert str(caught.value) == str(NanLossError("The loss is NaN"))
    with pytest.raises(torchport.TorchportError, match=r"SIGKILL.*resume"):
        call_in_processes(lambda: os.kill(os.getpid(), signal.SIGKILL))


def check_spmd_under_a_stock_trainer(folder):
    def fit(*callbacks, **options):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(FEATURES, CLASSES, False), torchport.nn.BatchNorm1d(CLASSES))
        module = torchport.ClassificationEstimatorModule(net)
        trainer = make_trainer(
            max_steps=5, callbacks=list(callbacks), default_root_dir=folder, **options
        )
        trainer.fit(module, ENTRY.loader(BATCH))
        return module.state_dict()

    work, on_cpu = Work(), fit(accelerator="cpu")  # autograd has begun before XLA
    on_two = fit(work, accelerator=XLAAccelerator(), strategy=SPMDStrategy(2))
    assert_same_weights(on_two, on_cpu, atol=1e-5)
    assert (work.steps[4].compiles, work.steps[4].reads) == (0, 0)
    assert_same_weights(fit(accelerator=XLAAccelerator()), on_cpu, atol=1e-5)
    with pytest.raises(torchport.TorchportError, match="XLA has 2 devices"):
        SPMDStrategy(4)


def check_a_base_models_towers():
    def fit(batch_size, **run_config):
        torch.manual_seed(0)
        x, y = ENTRY.examples(ROWS)
        data = {"training": torch.utils.data.StackDataset(x=x, y=y)}
        model = Classifier(
            data, dropout=0.0, learning_rate=0.01, batch_size=batch_size, run_config=run_config
        )
        model.fit(7)
        return weights(model), model.steps_per_epoch

    towers, whole = fit(BATCH // 2, accelerator="xla", devices=2), fit(BATCH)
    assert_same_weights(towers[0], whole[0], atol=1e-5)
    assert towers[1] == whole[1]


if __name__ == "__main__":
    check_training_in_a_replica(Path(sys.argv[1]))
    check_collectives_and_errors()
    check_a_host_without_rank_zero(Path(sys.argv[1]))
    check_full_precision()
    check_spmd_under_a_stock_trainer(Path(sys.argv[1]))
    check_a_base_models_towers()
