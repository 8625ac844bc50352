"""Model directories that are empty, read-only or behind the module."""

import os

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from tests.helpers.digits import TEST, TRAIN, classifier
from tests.runtime.toy import Toy, numbered
from torchport import Estimator
from torchport.demo import copy_run
from torchport_compat.errors import ConfigError, TorchportWarning


def test_a_tensorflow_run_starts_over_after_a_failure_that_saved_nothing(tmp_path):
    def fail(trainer, *_):
        if trainer.global_step == 123:
            raise ZeroDivisionError

    unbroken, retried = (Estimator(classifier(), copy_run(tmp_path / name)) for name in "ab")
    with pytest.raises(ZeroDivisionError):
        retried.train(TRAIN, [LambdaCallback(on_train_batch_end=fail)], max_steps=125)
    results = [run.train(TRAIN, max_steps=125).evaluate(TEST) for run in (retried, unbroken)]
    assert results[0] == results[1]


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
