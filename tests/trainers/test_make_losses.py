"""What a subclass may do inside `make_losses`."""

from collections import UserDict

import pytest
import torch

from tests.helpers.trainers import make_trainer
from tests.trainers.ports import BATCHES, fit
from tests.trainers.two_weights import SGD, Numbers, own_losses, subclass, train
from torchport import trainers
from torchport_compat.errors import ConfigError


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_update_that_make_losses_appends_runs_once_a_step(accumulate):
    steps = []

    def appending(self, batch):
        self.update_ops.append(lambda: steps.append(batch["global_step"]))
        return own_losses(self, batch)

    module = subclass(trainers.BaseTrainer, appending)(SGD, Numbers())
    module.update_ops.append(lambda: steps.append("standing"))
    fit(module, max_steps=4, accumulate_grad_batches=accumulate)
    assert steps == ["standing", 1, "standing", 2, "standing", 3]


def test_make_losses_may_call_lightnings_log():
    def logging(self, batch):
        self.log_dict({"a": self.model.a.item()})
        return own_losses(self, batch)

    kind = subclass(trainers.BaseTrainer, logging)
    assert fit(kind(SGD, Numbers()), max_steps=3).callback_metrics["a"] == 1
    assert train(kind(SGD, Numbers()), 3) == (0, 1)


def test_any_mapping_gets_the_step_and_keeps_its_type():
    def reading(self, batch):
        assert type(batch) is UserDict
        return {"a": self.model.a * batch["global_step"]}

    module = subclass(trainers.BaseTrainer, reading)(SGD, Numbers())
    batches = [UserDict(batch) for batch in BATCHES[:3]]
    fit(module, batches, max_steps=3)
    assert module.model.a.item() == 2 - 1 - 2
    assert "global_step" not in batches[0]


def test_a_gradient_penalty_can_be_validated():
    def penalty(self, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad((self.model.a * x).sum(), x, create_graph=True)
        return {"a": slope.square().mean() + (self.model.a * batch["x"]).mean() * 0}

    module = subclass(trainers.BaseTrainer, penalty)(SGD, Numbers())
    loader = torch.utils.data.DataLoader(BATCHES[:2], batch_size=None)
    (results,) = make_trainer().validate(module, loader)
    assert results["val_loss"] == 4


def test_a_loss_that_later_loses_its_gradient_is_explained():
    def fading(self, batch):
        return {"a": self.model.a * 1 if self.global_step < 2 else torch.tensor(0.0)}

    with pytest.raises(ConfigError, match=r"'a' has no gradient.*multiply it by 0"):
        train(subclass(trainers.BaseTrainer, fading)(SGD, Numbers()), 3)


def test_trial_runs_leave_the_trainers_own_layers_alone():
    def normalizing(self, batch):
        self.norm(batch["x"])
        return own_losses(self, batch)

    module = subclass(trainers.BaseTrainer, normalizing)(SGD, Numbers())
    module.norm = torch.nn.BatchNorm1d(6)
    train(module, 4)
    assert module.norm.num_batches_tracked == 3
