"""Input functions that draw random numbers, or run out."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split

from tests.runtime.toy import Toy, data, numbered
from torchport import Estimator
from torchport_compat.errors import ConfigError


def split():
    return DataLoader(random_split(TensorDataset(*data()), [12, 10])[0], 4)


def shuffled():
    return [numbered()[index] for index in torch.randperm(6)]


@pytest.mark.parametrize("input_fn", [split, shuffled, lambda: iter(shuffled())])
def test_what_input_fn_itself_draws_is_the_same_after_a_resume(input_fn, tmp_path):
    unbroken = Estimator(Toy(), None, {"seed": 0}).train(input_fn, max_steps=16)
    Estimator(Toy(), tmp_path, {"seed": 0}).train(input_fn, max_steps=8)
    resumed = Estimator(Toy(), tmp_path).train(input_fn, max_steps=16)
    assert resumed.module.seen == unbroken.module.seen[8:]


def test_an_iterator_that_runs_out_loses_no_step(tmp_path):
    estimator = Estimator(Toy(), tmp_path)
    with pytest.raises(ConfigError, match="used up"):
        estimator.train(iter(numbered(6)), steps=9)
    assert estimator.latest_checkpoint().name == "torchport-6.ckpt"
