"""Resuming in another precision than float32."""

import pytest
import torch

from tests.helpers.digits import TRAIN, classifier
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, numbered
from torchport import Estimator
from torchport.demo import copy_run


def test_float64_resumes_exactly(tmp_path):
    config, batches = {"seed": 0, "precision": "64-true"}, numbered()
    Estimator(Toy(), tmp_path, config).train(batches, steps=3)
    resumed = Estimator(Toy(), tmp_path, config).train(batches, steps=3)
    assert_same_weights(resumed.module, Estimator(Toy(), None, config).train(batches).module)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_a_tensorflow_runs_slots_follow_the_precision(dtype, tmp_path):
    config = {"precision": {"float64": "64-true", "bfloat16": "bf16-true"}[dtype]}
    module = Estimator(classifier(), copy_run(tmp_path), config).train(TRAIN, steps=1).module
    slots = module.named_optimizers["optimizer"].state.values()
    assert {slot["momentum"].dtype for slot in slots} == {getattr(torch, dtype)}
