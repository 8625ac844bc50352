"""Recipes beside the other things that a LightningModule may do."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn

import torchport
from tests.recipes.helpers import Plain, Watch, fit, modifier, pruner, recipe, zeros
from torchport.recipes import RecipeCallback, load_recipe
from torchport_compat.errors import ConfigError, TorchportWarning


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


@pytest.mark.parametrize(("leave_enabled", "at_last"), [(True, 72), (False, 0)])
def test_a_constant_pruners_end_lifts_only_its_own_mask(tmp_path, leave_enabled, at_last):
    holder = modifier("ConstantPruning", params="[fc.weight]", start_epoch=1, end_epoch=2)
    text = recipe(pruner(end_epoch=1, leave_enabled=leave_enabled), holder)
    watch = Watch(lambda module: zeros(module.net.fc.weight))
    fit(Plain(), RecipeCallback(text), watch, max_epochs=3).save_checkpoint(tmp_path / "a.ckpt")
    fit(Plain(), RecipeCallback(text), watch, max_epochs=4, ckpt_path=tmp_path / "a.ckpt")
    assert watch.seen[3:] == [72] * 5 + [at_last] * 8


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_a_computed_weight_that_stays_dense_is_named(norm):
    module = Plain()
    norm(module.net.out)
    with pytest.warns(TorchportWarning, match="<recipe>:3: __ALL_PRUNABLE__ leaves out net.out,"):
        fit(module, RecipeCallback(recipe(pruner("__ALL_PRUNABLE__"))), max_steps=1)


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


def test_a_native_recipes_format_may_be_quoted():
    native = load_recipe(recipe(pruner()))
    assert load_recipe(native.to_yaml().replace("recipe: 1", "recipe: '1'")) == native
    with pytest.raises(ConfigError, match="Upgrade"):
        load_recipe(native.to_yaml().replace("recipe: 1", "recipe: '2'"))


@pytest.mark.parametrize(("params", "line"), [("params: []", 3), ("params:", 3), ("", 2)])
def test_a_pruner_that_names_nothing_is_refused(params, line):
    with pytest.raises(ConfigError, match=f"<recipe>:{line}: this pruner has no params"):
        load_recipe(recipe(pruner()).replace("params: [fc.weight]", params))


def test_a_variable_may_be_overridden_with_a_numpy_number():
    text = "epochs: 1\n" + recipe(modifier("EpochRange", end_epoch="eval(epochs + 1)"))
    assert load_recipe(text, variables={"epochs": np.int64(5)}).end_epoch == 6


def test_a_dense_layer_that_is_tied_to_an_embedding_is_pruned():
    module, net = Plain(), Plain().net
    del module.net
    module.embedding, module.net = nn.Embedding(4, 12), net
    net.out.weight = module.embedding.weight
    fit(module, RecipeCallback(recipe(pruner("__ALL_PRUNABLE__"))), max_epochs=3)
    assert zeros(net.out.weight) == 36


def test_the_rate_that_is_logged_is_the_one_that_was_used():
    module = Plain(lambda p: torchport.optim.create("AdamOptimizer", p, lr=lambda step: 0.5))
    callback = RecipeCallback(recipe(modifier("SetLearningRate", learning_rate=0.1)))
    watch = Watch(lambda _: callback.summaries(0))
    fit(module, callback, watch, max_steps=2)
    assert watch.seen == [{"learning_rate": 0.1}] * 2
