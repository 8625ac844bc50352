"""Runs of SparseML's own Estimator, stopped in mid-schedule and finished here."""

import lightning
import numpy as np
import pytest
import torch

import torchport
from tests.helpers.trainers import make_trainer
from tests.recipes.helpers import Watch, modifier
from tests.recipes.recorded import LAST_STEP, STOP_STEP, Follow, Port, Run, batches, nonzero
from torchport.recipes import RecipeCallback, load_recipe
from torchport_compat.errors import TorchportWarning

RUNS = [
    "unstructured",
    "adam",
    "ftrl",
    "before_an_update",
    "channel",
    "filter",
    "block_1x4",
    "block_4x1",
]

pytestmark = pytest.mark.filterwarnings("error::torchport_compat.errors.TorchportWarning")


@pytest.mark.parametrize("name", RUNS)
def test_masks_and_losses_are_the_originals_at_every_step(fixtures, tmp_path, name):
    run = Run(fixtures, name, tmp_path)
    follow = Follow(run)
    run.estimator(recipe_path=run.recipe).train(batches, max_steps=1000, hooks=[follow])
    assert follow.losses == pytest.approx(run.losses[STOP_STEP:], rel=1e-4)


def test_the_recorded_runs_have_pruned_weights_that_come_back(fixtures, tmp_path):
    masks = Run(fixtures, "adam", tmp_path).arrays["fc1"][STOP_STEP:]
    assert np.count_nonzero(masks[1:] & ~masks[:-1]) > 10


def test_a_run_resumed_between_updates_with_the_converted_recipe_is_exact(fixtures, tmp_path):
    whole, broken = (Run(fixtures, "block_1x4", tmp_path / name) for name in "ab")
    expected, follow = Follow(whole), Follow(broken)
    whole.estimator(recipe_path=whole.recipe).train(batches, max_steps=LAST_STEP, hooks=[expected])
    broken.estimator(recipe_path=broken.recipe).train(batches, max_steps=31, hooks=[follow])
    native = load_recipe(broken.recipe).to_yaml()
    broken.estimator(recipe_path=native).train(batches, max_steps=LAST_STEP, hooks=[follow])
    assert follow.losses == expected.losses


def test_two_processes_end_with_the_originals_masks(fixtures, tmp_path):
    run = Run(fixtures, "unstructured", tmp_path)
    follow = Follow(run)
    halves = [(x[part], y[part]) for x, y in batches() for part in (slice(8), slice(8, 16))]
    estimator = run.estimator(devices=2, recipe_path=run.recipe)
    estimator.train(lambda: halves, max_steps=LAST_STEP, hooks=[follow])
    assert follow.losses == pytest.approx(run.losses[STOP_STEP:], rel=1e-4)


def test_a_plain_lightning_module_carries_on_from_the_report(fixtures, tmp_path):
    run = Run(fixtures, "block_4x1", tmp_path)

    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Port()
            self.sgd = torchport.optim.create(
                run.optimizer, self.parameters(), **run.optimizer_params
            )

        def configure_optimizers(self):
            return self.sgd

        def training_step(self, batch, batch_idx):
            self.loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            return self.loss

    module, watch = Plain(), Watch(lambda m: m.loss.item())
    report = torchport.load_tf_checkpoint(module.net, run.folder, optimizer=module.sgd)
    data = torch.utils.data.DataLoader(batches(), batch_size=None)
    make_trainer(RecipeCallback(run.recipe, start_from=report), watch, max_epochs=99).fit(
        module, data
    )
    assert watch.seen == pytest.approx(run.losses[STOP_STEP:], rel=1e-4)


def test_masks_are_held_with_no_recipe_and_a_recipe_catches_up_later(fixtures, tmp_path):
    run = Run(fixtures, "unstructured", tmp_path)
    for last in (30, 38):
        estimator = run.estimator()
        estimator.train(batches, max_steps=last)
        masks = run.masks(STOP_STEP)
        torch.testing.assert_close(nonzero(estimator.module.get_network(), masks), masks)
    estimator = run.estimator(recipe_path=run.recipe)
    estimator.train(batches, max_steps=39)
    for name, kept in nonzero(estimator.module.get_network(), masks).items():
        assert kept.sum() == run.masks(39)[name].sum()


def test_the_recipes_rate_takes_effect_with_a_warning_unless_the_old_is_kept(fixtures, tmp_path):
    changed, kept = (Run(fixtures, "unstructured", tmp_path / name) for name in "ab")
    text = changed.recipe.read_text() + modifier("SetLearningRate", learning_rate=0.5)
    estimator, follow = changed.estimator(recipe_path=text), Follow(kept)
    with pytest.warns(TorchportWarning, match=r"0\.5 at step 24.*\(0\.1\).*keep_learning_rate"):
        estimator.train(batches, steps=1)
    (optimizer,) = estimator.module.named_optimizers.values()
    assert optimizer.param_groups[0]["lr"] == 0.5
    kept.estimator(recipe_path=text, keep_learning_rate=True).train(
        batches, steps=5, hooks=[follow]
    )
    assert follow.losses == pytest.approx(kept.losses[STOP_STEP:][:5], rel=1e-4)


def test_renaming_a_recipe_by_hand_warns_that_the_rules_changed(fixtures, tmp_path):
    run = Run(fixtures, "filter", tmp_path)
    text = run.recipe.read_text().replace("re:net/conv./kernel", "second.weight")
    with pytest.warns(TorchportWarning, match="side='tensorflow'"):
        run.estimator(recipe_path=text).train(batches, steps=1)
