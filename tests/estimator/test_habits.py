"""States that users leave modules, inputs and folders in."""

import os

import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import torchport
from tests.estimator.test_tensorflow_runs import TEST, TRAIN, classifier
from tests.runtime.test_stock_trainer import trainer
from tests.runtime.toy import Toy, assert_same_weights, data, numbered
from torchport import Estimator
from torchport.demo import DigitsNet, copy_run
from torchport_compat.errors import ConfigError, TorchportWarning

SEEDED = {"seed": 0}


def seeded_net():
    torch.manual_seed(0)
    return DigitsNet()


@pytest.mark.parametrize("stock", [False, True])
def test_a_network_left_in_evaluation_mode_trains_in_training_mode(stock):
    usual, left = classifier(seeded_net()), classifier(seeded_net().eval())
    for module in (usual, left):
        if stock:
            trainer(max_steps=2).fit(module, TRAIN)
        else:
            Estimator(module).train(TRAIN, steps=2)
    assert_same_weights(left, usual)
    assert not any(layer.training for layer in left.model.modules())


def test_a_layer_in_evaluation_mode_stays_so():
    net = DigitsNet()
    norm = net.features[1].eval()
    Estimator(classifier(net)).train(TRAIN, steps=1).evaluate(TEST)
    assert not norm.training
    assert not norm.running_mean.any()


def split():
    return DataLoader(random_split(TensorDataset(*data()), [12, 10])[0], 4)


def shuffled():
    return [numbered()[index] for index in torch.randperm(6)]


@pytest.mark.parametrize("input_fn", [split, shuffled, lambda: iter(shuffled())])
def test_what_input_fn_itself_draws_is_the_same_after_a_resume(input_fn, tmp_path):
    unbroken = Estimator(Toy(), None, SEEDED).train(input_fn, max_steps=16)
    Estimator(Toy(), tmp_path, SEEDED).train(input_fn, max_steps=8)
    resumed = Estimator(Toy(), tmp_path).train(input_fn, max_steps=16)
    assert resumed.module.seen == unbroken.module.seen[8:]


def test_an_iterator_that_runs_out_loses_no_step(tmp_path):
    estimator = Estimator(Toy(), tmp_path)
    with pytest.raises(ConfigError, match="used up"):
        estimator.train(iter(numbered(6)), steps=9)
    assert estimator.latest_checkpoint().name == "torchport-6.ckpt"


def test_a_tensorflow_run_starts_over_after_a_failure_that_saved_nothing(tmp_path):
    def fail(trainer, *_):
        if trainer.global_step == 123:
            raise ZeroDivisionError

    unbroken, retried = (Estimator(classifier(), copy_run(tmp_path / name)) for name in "ab")
    with pytest.raises(ZeroDivisionError):
        retried.train(TRAIN, [LambdaCallback(on_train_batch_end=fail)], max_steps=125)
    results = [run.train(TRAIN, max_steps=125).evaluate(TEST) for run in (retried, unbroken)]
    assert results[0] == results[1]


def test_float64_resumes_exactly(tmp_path):
    config, batches = {**SEEDED, "precision": "64-true"}, numbered()
    Estimator(Toy(), tmp_path, config).train(batches, steps=3)
    resumed = Estimator(Toy(), tmp_path, config).train(batches, steps=3)
    assert_same_weights(resumed.module, Estimator(Toy(), None, config).train(batches).module)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_tensorflow_runs_slots_follow_the_precision(dtype, tmp_path):
    config = {"precision": {"float64": "64-true", "bfloat16": "bf16-true"}[dtype]}
    module = Estimator(classifier(), copy_run(tmp_path), config).train(TRAIN, steps=1).module
    slots = module.named_optimizers["optimizer"].state.values()
    assert {slot["momentum"].dtype for slot in slots} == {getattr(torch, dtype)}


def test_evaluating_an_empty_folder_warns(tmp_path):
    with pytest.warns(TorchportWarning, match="misspelt holds no checkpoint"):
        Estimator(classifier(), tmp_path / "misspelt").evaluate(TEST)


def test_a_read_only_run_can_be_evaluated_and_training_says_why_not(tmp_path):
    run = copy_run(tmp_path / "run")
    run.chmod(0o555)
    if os.access(run, os.W_OK):
        pytest.skip("this user may write anywhere")
    estimator = Estimator(classifier(), run)
    with pytest.warns(TorchportWarning, match="No summaries were written"):
        assert estimator.evaluate(TEST)["global_step"] == 120
    with pytest.raises(ConfigError, match="copy it first"):
        estimator.train(TRAIN)


def test_a_folder_that_cannot_be_made_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    estimator = Estimator(Toy(), tmp_path / "file/run")
    with pytest.raises(ConfigError, match="file is not a writable folder"):
        estimator.train(numbered())
    assert estimator.module.seen == []


def test_a_warm_start_gives_way_to_weights_that_were_loaded(tmp_path):
    module, other = classifier(checkpoint_path=copy_run(tmp_path)), classifier()
    module.load_state_dict(other.state_dict())
    assert Estimator(module).evaluate(TEST) == Estimator(other).evaluate(TEST)


def test_a_run_comes_back_from_spawned_processes(tmp_path):
    """`ddp_fork` is `ddp_spawn` without the imports."""
    rows = TensorDataset(*TRAIN.data)
    alone, spawned = (classifier(checkpoint_path=copy_run(tmp_path / name)) for name in "ab")
    trainer(max_steps=3).fit(alone, DataLoader(rows, 50))
    trainer(max_steps=3, strategy="ddp_fork", devices=1).fit(
        spawned,
        DataLoader(rows, 50, sampler=torch.utils.data.DistributedSampler(rows, 1, 0, False)),
    )
    assert spawned.global_step == 3
    for module in (alone, spawned):  # this needs the slots and the masks too
        trainer(max_steps=5).fit(module, TRAIN)
    assert_same_weights(spawned, alone, atol=1e-6)


def test_a_metric_may_stand_alone_and_give_a_dictionary():
    recall = torchmetrics.ClasswiseWrapper(
        torchmetrics.Recall("multiclass", num_classes=2, average=None)
    )
    module = torchport.ClassificationEstimatorModule(nn.Identity(), metrics=recall)
    results = Estimator(module).evaluate([(torch.eye(2), torch.tensor([0, 0]))])
    assert results["multiclassrecall_0"] == 0.5
