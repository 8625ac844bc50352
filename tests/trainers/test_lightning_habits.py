"""What people who know edflow or Lightning write without thinking."""

from collections import UserDict

import lightning
import pytest
import torch

from tests.trainers.ports import BATCHES, CONFIG, Base, Model, assert_weights, fit, make
from tests.trainers.test_steps import SGD, Numbers, own_losses, subclass, train
from torchport import trainers
from torchport.recipes import RecipeCallback
from torchport.runtime import Engine
from torchport_compat.errors import ConfigError, TorchportWarning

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
    (results,) = lightning.Trainer(logger=False, accelerator="cpu").validate(module, loader)
    assert results["val_loss"] == 4


def test_load_from_checkpoint_gives_the_weights_and_the_step(tmp_path):
    trained = make("base")
    fit(trained, max_steps=3).save_checkpoint(tmp_path / "a.ckpt")
    loaded = Base.load_from_checkpoint(tmp_path / "a.ckpt", config=CONFIG, model=Model())
    assert_weights(loaded, trained.model.state_dict())
    assert loaded.global_step == 3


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


def test_a_run_once_op_that_was_not_ported_is_refused():
    kind = subclass(trainers.BaseTrainer, own_losses, make_run_once_op=lambda self: None)
    with pytest.raises(ConfigError, match="Port it as run_once"):
        kind(SGD, Numbers())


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


def test_starting_afresh_in_another_runs_folder_is_warned_of(tmp_path):
    fit(make("base", root=tmp_path), max_steps=3)
    with pytest.warns(TorchportWarning, match="holds a run that reached step 3"):
        fit(make("base", root=tmp_path), max_steps=2)
