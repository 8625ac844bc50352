"""Recipes beside manual optimization, weight averaging and a module's own logging."""

import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging

import torchport
from tests.recipes.helpers import Plain, Watch, fit, modifier, pruner, recipe
from torchport.recipes import RecipeCallback


class Manual(Plain):
    def __init__(self, is_wrapped):
        super().__init__(momentum)
        self.automatic_optimization, self.is_wrapped = False, is_wrapped

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=self.is_wrapped)
        optimizer.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        optimizer.step()


def momentum(parameters):
    return torchport.optim.create("MomentumOptimizer", parameters, lr=0.2, momentum=0.9)


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_an_optimizer_stepped_by_hand_follows_the_whole_recipe(is_wrapped):
    text = recipe(
        pruner(),
        modifier("SetWeightDecay", weight_decay=0.1),
        modifier("TrainableParams", params="[out.weight]", trainable=False),
    )
    manual, automatic = Manual(is_wrapped), Plain(momentum)
    for module in (manual, automatic):
        fit(module, RecipeCallback(text, side="tensorflow"), max_epochs=3)
    torch.testing.assert_close(manual.state_dict(), automatic.state_dict(), rtol=0, atol=0)
    assert torch.equal(manual.net.out.weight, Plain().net.out.weight)


def test_an_average_of_the_weights_is_as_sparse_as_they_are():
    module, averaging = Plain(), StochasticWeightAveraging(0.01, swa_epoch_start=1)
    fit(module, averaging, RecipeCallback(recipe(pruner())), max_epochs=3)
    assert (module.net.fc.weight == 0).float().mean() == 0.75


def test_the_module_may_log_a_learning_rate_of_its_own():
    class Logging(Plain):
        def on_train_epoch_end(self):
            self.log("learning_rate", 7.0)

    callback = RecipeCallback(recipe(modifier("SetLearningRate", learning_rate=0.1)))
    assert fit(Logging(), callback, max_epochs=1).callback_metrics["learning_rate"] == 7


def test_the_rate_that_is_logged_is_the_one_that_was_used():
    module = Plain(lambda p: torchport.optim.create("AdamOptimizer", p, lr=lambda step: 0.5))
    callback = RecipeCallback(recipe(modifier("SetLearningRate", learning_rate=0.1)))
    watch = Watch(lambda _: callback.summaries(0))
    fit(module, callback, watch, max_steps=2)
    assert watch.seen == [{"learning_rate": 0.1}] * 2
