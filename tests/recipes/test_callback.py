import copy
import csv
import pickle
import warnings

import lightning
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import torchport
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.recipes.helpers import Net, Plain, Watch, fit, loader, modifier, pruner, recipe, zeros
from torchport.recipes import RecipeCallback, load_recipe
from torchport.runtime import Engine, RunConfig, StepModule
from torchport_compat.errors import CheckpointError, ConfigError, TorchportWarning

PRUNE = recipe(pruner())


def fc_zeros(module):
    return zeros(module.net.fc.weight)


def sparse_module():
    module = Plain()
    with torch.no_grad():
        module.net.fc.weight[::2] = 0
    return module


class Stepped(StepModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net()

    def get_network(self):
        return self.net

    def create_optimizers(self):
        return {"all": torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)}

    def compute_losses(self, batch):
        return {"all": nn.functional.mse_loss(self.net(batch[0]), batch[1])}


def test_prunes_on_schedule_and_leaves_names_alone():
    module, watch = Plain(), Watch(fc_zeros)
    names = list(module.state_dict())
    fit(module, RecipeCallback(PRUNE), watch, max_epochs=4)
    sparsities = [0.75 - 0.65 * (1 - min(step // 2, 6) / 6) ** 3 for step in range(1, 17)]
    assert watch.seen == [round(96 * sparsity) for sparsity in sparsities]
    assert list(module.state_dict()) == names
    assert zeros(module.net.out.weight) == 0


@pytest.mark.parametrize("kind", [Plain, Stepped])
@pytest.mark.parametrize("side", ["tensorflow", "pytorch"])
@pytest.mark.parametrize("batches", [4, 5])
def test_final_sparsity_is_reached_in_the_last_epoch_with_accumulation(kind, side, batches):
    module = kind()
    callback = RecipeCallback(PRUNE, side=side)
    fit(module, callback, batches=batches, max_epochs=3, accumulate_grad_batches=2)
    assert fc_zeros(module) == 72 + (side == "tensorflow")


@pytest.mark.parametrize("side", ["tensorflow", "pytorch"])
def test_a_step_module_and_a_plain_one_train_alike(side):
    text = recipe(pruner(), modifier("SetLearningRate", start_epoch=1, learning_rate=0.05))
    plain, stock, engined = Plain(), Stepped(), Stepped()
    fit(plain, RecipeCallback(text, side=side), max_epochs=4)
    fit(stock, RecipeCallback(text, side=side), max_epochs=4)
    callback = RecipeCallback(text, side=side)
    engine = Engine(engined, config=RunConfig(accelerator="cpu"))
    engine.train(loader, steps=7, hooks=[callback])
    engine.train(loader, steps=9, hooks=[callback])
    assert_same_weights(plain, stock)
    assert_same_weights(plain, engined)


@pytest.mark.parametrize("kind", [Plain, Stepped])
def test_the_epoch_range_stops_training(kind):
    module, callback = kind(), RecipeCallback(recipe(modifier("EpochRange", end_epoch=1.5)))
    assert fit(module, callback, max_epochs=9).global_step == 6
    before = copy.deepcopy(module.net)
    with pytest.warns(TorchportWarning, match="ends at step 6"):
        fit(module, callback, max_epochs=9)
    assert_same_weights(before, module.net)


@pytest.mark.parametrize("kind", [Plain, Stepped])
@pytest.mark.parametrize("side", ["tensorflow", "pytorch"])
def test_resuming_is_exact(tmp_path, kind, side):
    text = recipe(pruner(update_frequency=0.75))
    whole, resumed = kind(), kind()
    fit(whole, RecipeCallback(text, side=side), max_epochs=4)
    fit(kind(), RecipeCallback(text, side=side), max_epochs=2).save_checkpoint(tmp_path / "a.ckpt")
    torch.load(tmp_path / "a.ckpt", weights_only=True)
    fit(resumed, RecipeCallback(text, side=side), max_epochs=4, ckpt_path=tmp_path / "a.ckpt")
    assert_same_weights(whole, resumed)


@pytest.mark.parametrize("later", [PRUNE, None, recipe(pruner("[out.weight]"))])
def test_the_same_weights_stay_zero_after_a_resume_with_momentum(tmp_path, later):
    first, resumed = Plain(), Plain()
    fit(first, RecipeCallback(PRUNE), max_epochs=3).save_checkpoint(tmp_path / "a.ckpt")
    fit(resumed, RecipeCallback(later), max_epochs=5, ckpt_path=tmp_path / "a.ckpt")
    assert torch.equal(first.net.fc.weight == 0, resumed.net.fc.weight == 0)
    assert not torch.equal(first.net.fc.weight, resumed.net.fc.weight)


def test_an_edited_recipe_is_caught_up_with_before_the_first_step(tmp_path):
    first, resumed, watch = (
        Plain(),
        Plain(),
        Watch(lambda m: (fc_zeros(m), zeros(m.net.out.weight))),
    )
    fit(first, RecipeCallback(PRUNE), max_epochs=4).save_checkpoint(tmp_path / "a.ckpt")
    edited = recipe(pruner("__ALL_PRUNABLE__", final_sparsity=0.875))
    fit(resumed, RecipeCallback(edited), watch, max_epochs=5, ckpt_path=tmp_path / "a.ckpt")
    assert watch.seen == [(84, 42)] * 4
    assert not resumed.net.fc.weight[first.net.fc.weight == 0].any()


def test_a_second_fit_carries_on_with_new_parameter_objects():
    module, callback, watch = Plain(), RecipeCallback(PRUNE), Watch(fc_zeros)
    fit(module, callback, max_epochs=2)
    pruned = module.net.fc.weight == 0
    module.net.fc.weight = nn.Parameter(module.net.fc.weight.detach().clone())
    fit(module, callback, watch, max_epochs=1)
    assert watch.seen == [70, 72, 72, 72]
    assert not module.net.fc.weight[pruned].any()
    assert torch.equal(callback.masks["net.fc.weight"], module.net.fc.weight != 0)


def test_a_used_callback_starts_afresh_on_another_module_and_can_be_pickled():
    first, second, callback = Plain(), Plain(), RecipeCallback(PRUNE)
    fit(first, callback, max_epochs=1)
    fit(second, callback, max_epochs=1)
    assert_same_weights(first, second)
    torch.testing.assert_close(pickle.loads(pickle.dumps(callback)).masks, callback.masks)


def test_masks_that_the_weights_have_left_are_dropped_with_a_warning():
    module, callback = (
        Plain(),
        RecipeCallback(recipe(modifier("ConstantPruning", params="__ALL__"))),
    )
    module.net.fc.weight.data[0] = 0
    fit(module, callback, max_epochs=1)
    module.net.fc.weight.data[0] = 1
    with pytest.warns(TorchportWarning, match="net.fc.weight are no longer zero"):
        fit(module, callback, max_epochs=1)
    assert fc_zeros(module) == 0


def test_a_newer_state_is_refused():
    with pytest.raises(CheckpointError, match="Upgrade"):
        RecipeCallback().load_state_dict({"format_version": 99})


def test_a_frozen_layer_is_pruned_too():
    module = Plain()
    module.net.fc.requires_grad_(False)
    fit(module, RecipeCallback(recipe(pruner("__ALL_PRUNABLE__"))), max_epochs=3)
    assert (fc_zeros(module), zeros(module.net.out.weight)) == (72, 36)
    assert zeros(module.net.fc.bias) == 0


def test_global_pruning_ranks_all_layers_together():
    module = Plain()
    module.net.out.weight.data *= 100
    one_shot = pruner("__ALL_PRUNABLE__", "GlobalMagnitudePruning", final_sparsity=0.5, end_epoch=0)
    magnitudes = torch.cat([module.net.fc.weight.flatten(), module.net.out.weight.flatten()]).abs()
    expected = module.net.fc.weight.abs() <= magnitudes.sort().values[71]
    fit(module, RecipeCallback(recipe(one_shot)), max_steps=1)
    assert expected.sum() > 48
    assert torch.equal(module.net.fc.weight == 0, expected)


def test_leave_enabled_false_lets_the_weights_grow_back():
    watch = Watch(fc_zeros)
    text = recipe(pruner(end_epoch=1, leave_enabled=False))
    fit(Plain(), RecipeCallback(text), watch, max_steps=5)
    assert watch.seen[-2:] == [72, 0]


def test_constant_pruning_holds_the_zeros_from_before_the_first_step_until_its_end():
    watch = Watch(fc_zeros)
    text = recipe(modifier("ConstantPruning", params="__ALL__", end_epoch=1))
    fit(sparse_module(), RecipeCallback(text), watch, max_steps=5)
    assert watch.seen == [48, 48, 48, 48, 0]


def test_constant_pruning_can_follow_gradual_pruning():
    watch = Watch(fc_zeros)
    holder = modifier("ConstantPruning", params="[fc.weight]", start_epoch=1)
    fit(Plain(), RecipeCallback(recipe(holder, pruner(end_epoch=1))), watch, max_steps=6)
    assert watch.seen[3:] == [72] * 3


@pytest.mark.parametrize("text", [None, PRUNE])
def test_sparse_transfer_keeps_the_zeros_but_trains_a_layer_that_starts_as_zeros(text):
    module, watch = sparse_module(), Watch(lambda m: bool(m.net.fc.weight[::2].any()))
    nn.init.zeros_(module.net.out.weight)
    fit(module, RecipeCallback(text, sparse_transfer_learn=True), watch, max_epochs=3)
    assert not any(watch.seen)
    assert (fc_zeros(module), zeros(module.net.out.weight)) == (72 if text else 48, 0)


def test_pruned_gradients_do_not_count_towards_clipping():
    module = sparse_module()
    before = copy.deepcopy(module)
    callback = RecipeCallback(sparse_transfer_learn=True)
    fit(module, callback, max_steps=1, gradient_clip_val=0.1)
    moves = [p - q for p, q in zip(module.parameters(), before.parameters(), strict=True)]
    assert torch.cat([m.flatten() for m in moves]).norm().item() == pytest.approx(0.02, rel=1e-4)


@pytest.mark.parametrize(("keep", "rates"), [(False, [0.2, 0.2, 0.05, 0.05]), (True, [0.2] * 4)])
def test_the_learning_rate_takes_effect_unless_it_is_kept(keep, rates):
    text = recipe(modifier("SetLearningRate", start_epoch=0.5, learning_rate=0.05))
    watch = Watch(lambda m: m.optimizers().param_groups[0]["lr"])
    fit(Plain(), RecipeCallback(text, side="pytorch", keep_learning_rate=keep), watch, max_epochs=1)
    assert watch.seen == rates


def test_settings_reach_only_their_parameter_groups():
    def two_groups(parameters):
        first, *rest = parameters
        return torch.optim.SGD([{"params": [first]}, {"params": rest}], lr=0.2)

    text = recipe(
        modifier("SetLearningRate", learning_rate=0.05, param_groups=[1]),
        modifier("SetWeightDecay", weight_decay=0.01, param_groups=[0]),
    )
    groups = fit(Plain(two_groups), RecipeCallback(text), max_steps=1).optimizers[0].param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(0.2, 0.01), (0.05, 0)]
    with pytest.raises(ConfigError, match="<recipe>:2: there is no parameter group 1"):
        fit(Plain(), RecipeCallback(text), max_steps=1)


def test_weight_decay_acts_on_tensorflows_optimizers_as_on_sgd():
    ours = Plain(lambda p: torchport.optim.create("MomentumOptimizer", p, lr=0.2, momentum=0.9))
    stock = Plain(lambda p: torch.optim.SGD(p, lr=0.2, momentum=0.9, weight_decay=0.1))
    fit(ours, RecipeCallback(recipe(modifier("SetWeightDecay", weight_decay=0.1))), max_epochs=1)
    fit(stock, max_epochs=1)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_overriding_a_scheduler_is_warned_of():
    def scheduled(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    callback = RecipeCallback(recipe(modifier("SetLearningRate", learning_rate=0.05)))
    with pytest.warns(TorchportWarning, match="overrides the module's scheduler"):
        fit(Plain(scheduled), callback, max_steps=1)


@pytest.mark.parametrize("kind", [Plain, Stepped])
@pytest.mark.parametrize("trainable", [False, True])
def test_trainable_params_follow_their_start_and_end(kind, trainable):
    module, watch = kind(), Watch(lambda m: m.net.fc.weight.detach().clone())
    module.net.fc.requires_grad_(not trainable)
    watch.seen.append(watch.look(module))
    switch = modifier(
        "TrainableParams", params="['re:fc']", trainable=trainable, start_epoch=0.5, end_epoch=1
    )
    fit(module, RecipeCallback(recipe(switch)), watch, max_steps=6)
    moved = [not torch.equal(a, b) for a, b in zip(watch.seen, watch.seen[1:], strict=False)]
    assert moved == [not trainable] * 2 + [trainable] * 2 + [not trainable] * 2
    assert module.net.fc.weight.requires_grad is not trainable


def test_two_optimizers_make_one_step_and_never_see_unmasked_weights():
    class Alternating(Plain):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.seen = []

        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters()) for layer in self.net.children()]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.seen.append(fc_zeros(self))
                self.zero_grad()
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

    module, watch = Alternating(), Watch(fc_zeros)
    fit(module, RecipeCallback(PRUNE, side="tensorflow"), max_epochs=4)
    fit(Plain(), RecipeCallback(PRUNE, side="tensorflow"), watch, max_epochs=4)
    assert module.seen[2::2] == module.seen[3::2] == watch.seen[:-1]


def test_an_input_without_a_length_needs_steps_per_epoch():
    with pytest.raises(ConfigError, match="Give steps_per_epoch"):
        make_trainer(RecipeCallback(PRUNE), max_epochs=1).fit(Plain(), (b for b in loader()))
    module = Plain()
    make_trainer(RecipeCallback(PRUNE, steps_per_epoch=1), max_epochs=1).fit(
        module, (b for b in loader())
    )
    assert fc_zeros(module) == 72


def test_an_engines_input_without_a_length_needs_steps_per_epoch_too():
    engine = Engine(Stepped(), config=RunConfig(accelerator="cpu"))
    with pytest.raises(ConfigError, match="Give steps_per_epoch"):
        engine.train(lambda: (b for b in loader()), steps=2, hooks=[RecipeCallback(PRUNE)])


@pytest.mark.parametrize("steps", [0, -1, 2.5, "4", True, float("nan")])
def test_bad_steps_per_epoch_are_refused(steps):
    with pytest.raises(ConfigError, match="steps_per_epoch"):
        RecipeCallback(PRUNE, steps_per_epoch=steps)


@pytest.mark.parametrize(("kind", "name"), [(Plain, "net.fc.weight"), (Stepped, "fc.weight")])
def test_sparsity_is_logged(tmp_path, kind, name):
    logger = CSVLogger(tmp_path)
    fitted = fit(kind(), RecipeCallback(PRUNE), max_epochs=3, logger=logger, log_every_n_steps=4)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row[f"sparsity/{name}"]]
    assert [(row["step"], round(96 * float(row["sparsity/total"]))) for row in rows] == [
        ("4", 54),
        ("8", 70),
        ("12", 72),
    ]
    assert fitted.callback_metrics["sparsity/total"] == 0.75


def test_the_weights_are_masked_after_a_failure_in_mid_update():
    class Fail(lightning.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            if trainer.global_step == 14:
                raise RuntimeError("lost")

    module = Plain()
    with pytest.raises(RuntimeError, match="lost"):
        fit(module, RecipeCallback(PRUNE, side="tensorflow"), Fail(), max_epochs=4)
    assert fc_zeros(module) == 73


def test_a_native_recipe_trains_like_its_source(tmp_path):
    load_recipe(PRUNE, side="tensorflow").save(tmp_path / "native.yaml")
    source, native = Plain(), Plain()
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchportWarning)
        fit(source, RecipeCallback(PRUNE, side="tensorflow"), max_epochs=2)
        fit(native, RecipeCallback(tmp_path / "native.yaml"), max_epochs=2)
    assert_same_weights(source, native)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_other_precisions(precision):
    module = Plain()
    fit(module, RecipeCallback(PRUNE, side="tensorflow"), max_epochs=4, precision=precision)
    assert fc_zeros(module) == 73


def test_an_embedding_with_sparse_gradients_stays_masked():
    class Embedded(Plain):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0].argmax(1)).sub(batch[1]).square().mean()

    module = Embedded()
    module.net = nn.Embedding(8, 4, sparse=True)
    fit(module, RecipeCallback(recipe(pruner("[net.weight]"))), max_epochs=4)
    assert zeros(module.net.weight) == 24


@pytest.mark.parametrize(("leave_enabled", "at_last"), [(True, 72), (False, 0)])
def test_a_constant_pruners_end_lifts_only_its_own_mask(tmp_path, leave_enabled, at_last):
    holder = modifier("ConstantPruning", params="[fc.weight]", start_epoch=1, end_epoch=2)
    text = recipe(pruner(end_epoch=1, leave_enabled=leave_enabled), holder)
    watch = Watch(lambda module: zeros(module.net.fc.weight))
    fit(Plain(), RecipeCallback(text), watch, max_epochs=3).save_checkpoint(tmp_path / "a.ckpt")
    fit(Plain(), RecipeCallback(text), watch, max_epochs=4, ckpt_path=tmp_path / "a.ckpt")
    assert watch.seen[3:] == [72] * 5 + [at_last] * 8
