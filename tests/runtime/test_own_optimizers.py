"""Modules whose `configure_optimizers` is the user's."""

import pytest
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, data
from torchport import optim
from torchport.runtime import Engine, StepModule, array_input_fn
from torchport_compat.errors import CheckpointError, ConfigError, TorchportWarning

INPUT = array_input_fn(*data(), 4)


class Decaying(Toy):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, 4)]


class Unnamed(Decaying):
    create_optimizers = StepModule.create_optimizers


class Cycling(Toy):
    def configure_optimizers(self):
        (optimizer,) = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches and 20
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, steps, cycle_momentum=False)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@pytest.mark.parametrize("kind", [Decaying, Unnamed, Cycling])
def test_an_engine_carries_schedulers_from_call_to_call_and_through_files(kind, tmp_path):
    unbroken, continued = kind(), kind()
    Engine(unbroken).train(INPUT, steps=16)
    for stop in [4, 6, 7, 16]:
        Engine(continued).train(INPUT, max_steps=stop)
        engine = Engine(resumed := kind(), tmp_path)
        engine.train(INPUT, max_steps=stop)
        engine.save()
    assert_same_weights(continued, unbroken)
    assert_same_weights(resumed, unbroken)


def test_a_loader_that_configure_optimizers_opens_still_resumes_exactly(tmp_path):
    def fit(steps, ckpt_path=None):
        module, trainer = Cycling(dropout=0.3), make_trainer(max_steps=steps)
        torch.manual_seed(5 if ckpt_path else 1)
        loader = DataLoader(TensorDataset(*data()), 4, shuffle=True)
        trainer.fit(module, loader, ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module

    fit(2)
    assert_same_weights(fit(9, tmp_path / "2.ckpt"), fit(9))


def test_slots_move_to_a_new_optimizer_of_the_same_kind_and_others_are_warned_of():
    class Same(Toy):
        def configure_optimizers(self):
            return optim.create(self.kind, self.parameters(), learning_rate=self.rate)

    unbroken, same, other = Toy(), Toy(), Toy()
    Engine(unbroken).train(INPUT, epochs=2)
    for module, kind in [(same, Same), (other, Decaying)]:
        make_trainer(max_epochs=1).fit(module, INPUT)
        module.__class__ = kind
    make_trainer(max_epochs=1).fit(same, INPUT)
    assert_same_weights(same, unbroken)
    with pytest.warns(TorchportWarning, match="AdamOptimizer state is dropped"):
        make_trainer(max_epochs=1).fit(other, INPUT)


def test_another_optimizers_checkpoint_is_refused(tmp_path):
    Engine(Toy(), tmp_path).train(INPUT, steps=1)
    with pytest.raises(CheckpointError, match="other optimizers"):
        Engine(Decaying(), tmp_path).train(INPUT, steps=1)


def test_a_scheduler_that_the_optimizers_own_schedule_would_undo_is_refused():
    with pytest.raises(ConfigError, match="OneCycleLR would have no effect"):
        make_trainer(max_steps=2).fit(Cycling(rate=lambda step: 0.1 / (step + 1)), INPUT)


def test_an_optimizer_that_needs_a_closure_gets_one():
    class Quasi(Toy):
        def create_optimizers(self):
            return {"all": torch.optim.LBFGS(self.parameters(), max_iter=3)}

    module, expected = Quasi(), Quasi()
    Engine(module).train([data()], steps=2)
    (optimizer,) = expected.named_optimizers.values()

    def closure():
        optimizer.zero_grad()
        (loss := expected.compute_losses(data())["all"]).backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    assert_same_weights(module, expected)
