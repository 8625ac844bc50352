"""Rates, ends and turns, as a config or a recipe gives them."""

import lightning
import pytest

from tests.trainers.ports import BATCHES, fit, make
from tests.trainers.two_weights import SGD, Numbers, own_losses, subclass, train
from torchport import trainers
from torchport.recipes import RecipeCallback
from torchport.runtime import Engine
from torchport_compat.errors import TorchportWarning

RATE = "- !SetLearningRateModifier\n  learning_rate: 0.5\n"


def test_a_recipes_rate_is_scaled_for_slow_keys_and_list_entries():
    kind = subclass(
        trainers.ListTrainer,
        lambda self, batch: [own_losses(self, batch), {"a": self.model.a * 1}],
        slow_keys=["b"],
        slow_factor=0.25,
        get_learning_rate_multiplier=lambda self, i: [2.0, 4.0][i],
    )
    module = kind(SGD, Numbers())
    logged = {}

    class Look(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            logged.update(module.summaries(), **callback.summaries(module.global_step))

    callback = RecipeCallback(RATE)
    fit(module, max_steps=3, callbacks=[callback, Look()])
    assert (module.model.a.item(), module.model.b.item()) == (2 - 2 - 1, 3 - 0.25)
    assert (logged["lr"], logged["learning_rate"], logged["slow_lr"]) == (0.5, 0.5, 0.125)


def test_a_run_that_has_had_its_epochs_takes_no_further_step(tmp_path):
    def module():
        return make("base", num_steps=None, num_epochs=2)

    first, resumed, initialized = module(), module(), module()
    fit(first, BATCHES[:3]).save_checkpoint(tmp_path / "a.ckpt")
    fit(resumed, BATCHES[:3], ckpt_path=tmp_path / "a.ckpt")
    initialized.initialize(tmp_path / "a.ckpt")
    fit(initialized, BATCHES[:3])
    assert first.global_step == resumed.global_step == initialized.global_step == 6


def test_epochs_that_cannot_be_counted_are_warned_of():
    module = make("base", num_steps=None, num_epochs=2)
    with pytest.warns(TorchportWarning, match="num_epochs has no effect"):
        Engine(module).train(lambda: iter(BATCHES), steps=2)


def test_a_stages_end_may_be_text_as_pyyaml_leaves_it():
    assert make("staged", stages={1: {"end": "1e1", "losses": []}}).last_step() == 10


def test_turns_and_slow_keys_may_come_from_the_config():
    config = SGD | {"opt_frequency": {"a": 1, "b": 2}, "slow_keys": ["b"], "slow_factor": "25e-2"}
    assert train(subclass(trainers.FrequencyTrainer, own_losses)(config, Numbers()), 4) == (1, 2.5)
    kind = subclass(trainers.FrequencyTrainer, own_losses, opt_frequency=["b"], slow_keys=[])
    assert train(kind(config, Numbers()), 4) == (2, 0)
