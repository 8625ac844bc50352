"""Each front end beside a plain LightningModule, under the features that Lightning's users know."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    EMAWeightAveraging,
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.model_summary import summarize
from torch.optim import lr_scheduler

import torchport
from tests.contract.data_modules import Data, Dictionaries, Hooked
from tests.contract.entry import BATCH, CLASSES, all_entries
from tests.contract.twin import Twin, built, make_twin, mixed_with
from tests.front_ends.modules import spec
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from torchport.runtime.callbacks.base import find_callback
from torchport.runtime.front_end import FrontEnd
from torchport_compat.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("ignore")


class Rows(Logger):
    """Keeps `{name: {step: value}}`."""

    name = version = "rows"

    def __init__(self):
        super().__init__()
        self.rows = defaultdict(dict)

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.rows[name][step] = float(value)

    def log_hyperparams(self, *_, **__):
        pass

    @property
    def rates(self):
        return [values for name, values in self.rows.items() if name.startswith("lr-")]


class OneCycle:
    def configure_optimizers(self):
        optimizers, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        cycle = lr_scheduler.OneCycleLR(optimizers[0], 0.05, steps, cycle_momentum=False)
        return optimizers, [{"scheduler": cycle, "interval": "step"}]


class Plateau:
    def configure_optimizers(self):
        optimizers = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=0, threshold=0.9)
        return optimizers, [{"scheduler": plateau, "monitor": "val_loss"}]


class OwnOptimizer:
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


class WarmUp:
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, (self.trainer.global_step + 1) / 5)
        optimizer.step(closure=optimizer_closure)


class OwnClipping:
    def configure_gradient_clipping(self, optimizer, **_):
        self.clip_gradients(optimizer, 0.01, "value")


@dataclass(frozen=True)
class Feature:
    """`refused` is the name in the error of a front end that steps by hand."""

    mixin: type | None = None
    callbacks: Callable = list
    options: dict = field(default_factory=dict)
    refused: str | None = None
    schedules: bool = False
    data: type = Data
    shows_example: bool = False


def scheduled_accumulation():
    return [GradientAccumulationScheduler({1: 2, 2: 4})]


def swa():
    return [StochasticWeightAveraging(0.001, swa_epoch_start=2, annealing_epochs=2)]


FEATURES = {
    "nothing": Feature(),
    "one cycle": Feature(OneCycle, refused="OneCycleLR", schedules=True),
    "one cycle, accumulated": Feature(
        OneCycle, options={"accumulate_grad_batches": 2}, refused="OneCycleLR", schedules=True
    ),
    "plateau": Feature(Plateau, refused="ReduceLROnPlateau", schedules=True),
    "own optimizer": Feature(OwnOptimizer, refused="configure_optimizers|StepLR"),
    "optimizer_step": Feature(WarmUp, refused="optimizer_step", schedules=True),
    "clipping": Feature(options={"gradient_clip_val": 0.1}),
    "accumulation": Feature(options={"accumulate_grad_batches": 2}),
    "scheduled accumulation": Feature(
        callbacks=scheduled_accumulation, refused="GradientAccumulationScheduler"
    ),
    "swa": Feature(callbacks=swa, refused="StochasticWeightAveraging", schedules=True),
    "ema": Feature(callbacks=lambda: [EMAWeightAveraging(decay=0.8)]),
    "data module": Feature(data=Hooked),
    "dictionaries": Feature(data=Dictionaries),
    "example input": Feature(options={"enable_model_summary": True}, shows_example=True),
}
each_feature = pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)


def fit(entry, module, feature, *extra, batch_size=BATCH, ckpt_path=None, **options):
    callbacks = [LearningRateMonitor("step"), *feature.callbacks(), *extra]
    options = {"max_epochs": 3, "num_sanity_val_steps": 0, **feature.options, **options}
    trainer = make_trainer(*callbacks, logger=Rows(), log_every_n_steps=1, **options)
    data = feature.data(entry, batch_size)
    if feature.data is Dictionaries and isinstance(module, Twin):
        data = Data(entry, batch_size)
    elif feature.data is Dictionaries and not isinstance(module, FrontEnd):
        pytest.skip("its own source says what a batch is")
    if feature.shows_example and not isinstance(module, Twin):
        module.example_input_array = module.example_inputs(entry.input_fn()()[0])
    trainer.fit(mixed_with(feature.mixin, module), datamodule=data, ckpt_path=ckpt_path)
    return trainer


def assert_recipe_is_met(module, recipe):
    network = dict(module.get_network().named_parameters())
    assert recipe.masks
    for name in recipe.masks:
        assert (network[name] == 0).sum() == pytest.approx(network[name].numel() / 2, abs=1.5)


def is_honoured(entry, feature):
    if not built(entry).automatic_optimization:
        return feature.refused is None
    return entry.constant_rate or not feature.schedules


def require(entry, feature):
    if not is_honoured(entry, feature):
        pytest.skip("it is refused, as another test shows")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_feature
def test_it_trains_as_its_twin_does_or_refuses_by_name(entry, feature):
    module, twin = entry.module(), make_twin(entry)
    if not is_honoured(entry, feature):
        if twin.automatic_optimization and feature.mixin is WarmUp:
            pytest.skip("the hook itself overwrites the schedule")
        with pytest.raises(ConfigError, match=feature.refused):
            fit(entry, module, feature)
        assert module.global_step == 0
        return
    ours, accumulate = fit(entry, module, feature), feature.options.get("accumulate_grad_batches")
    if twin.automatic_optimization:
        theirs = fit(entry, twin, feature)
    else:  # for which Lightning neither clips nor accumulates
        twin.clip = feature.options.get("gradient_clip_val")
        off = {"gradient_clip_val": None, "accumulate_grad_batches": 1}
        theirs = fit(entry, twin, feature, batch_size=BATCH * (accumulate or 1), **off)

    assert_same_weights(weights(module), weights(twin.inner), atol=1e-5)
    assert module.global_step == ours.global_step == theirs.global_step
    assert ours.estimated_stepping_batches == theirs.estimated_stepping_batches
    logged, expected = ours.logger.rows, theirs.logger.rows
    assert logged["loss"].keys() == expected["loss"].keys()
    if not (accumulate or feature.callbacks is scheduled_accumulation):  # ours is the step's mean
        assert logged["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    losses = {name: rows for name, rows in expected.items() if name.startswith("val_loss")}
    assert len(losses) == 1 + (feature.data is Hooked)
    for name, rows in losses.items():
        assert logged[name] == pytest.approx(rows, rel=1e-4)
    if feature.data is Hooked:
        assert ours.datamodule.calls == ["prepare_data", "setup", "teardown"]
    if feature.shows_example:
        assert [BATCH, CLASSES] in summarize(module, max_depth=-1).out_sizes
    if twin.automatic_optimization and entry.constant_rate:
        assert ours.logger.rates == [pytest.approx(rates) for rates in theirs.logger.rates]


def test_the_clipping_hook_is_called_for_each_optimizer(entry):
    hooked, plain = entry.module(), entry.module()
    fit(entry, hooked, Feature(OwnClipping))
    fit(entry, plain, Feature(), gradient_clip_val=0.01, gradient_clip_algorithm="value")
    assert_same_weights(weights(hooked), weights(plain))


@pytest.mark.parametrize(
    "name",
    ["one cycle, accumulated", "own optimizer", "scheduled accumulation", "ema", "data module"],
)
def test_it_resumes_exactly_in_mid_epoch(entry, name, tmp_path):
    feature = FEATURES[name]
    require(entry, feature)
    unbroken, resumed = entry.module(0.2), entry.module(0.2)
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    fit(entry, unbroken, feature, saver)
    fit(entry, resumed, feature, ckpt_path=tmp_path / "step=5.ckpt")
    assert_same_weights(weights(resumed), weights(unbroken))


@pytest.mark.parametrize(
    "name", ["one cycle", "own optimizer", "optimizer_step", "swa", "ema", "data module"]
)
def test_an_estimator_honours_it_too(entry, name, tmp_path):
    feature = FEATURES[name]
    require(entry, feature)
    if entry.driver:
        pytest.skip("its estimator trains several modules")
    stock, module = entry.module(), mixed_with(feature.mixin, entry.module())
    fit(entry, stock, feature)
    engine = torchport.runtime.Engine(module, tmp_path / "run")
    engine.train(feature.data(entry), epochs=3, hooks=feature.callbacks())
    assert_same_weights(weights(module), weights(stock))


def rate_in_force(seen):
    def note(trainer, module, optimizer):
        seen[module.global_step] = trainer.optimizers[0].param_groups[0]["lr"]

    return LambdaCallback(on_before_optimizer_step=note)


@each_feature
def test_a_recipe_reaches_its_target_and_monitors_show_its_rate(entry, feature):
    require(entry, feature)
    module, recipe, used = entry.module(), entry.recipe(), {}
    recipe.steps_per_epoch = None
    trainer = fit(entry, module, feature, rate_in_force(used), recipe)
    assert_recipe_is_met(module, recipe)
    assert len(set(used.values())) > 1
    if feature.mixin is not WarmUp:  # which has the last word, after any monitor
        assert {step: trainer.logger.rates[0][step] for step in used} == used


@pytest.mark.parametrize("step", [pytest.param(0, marks=pytest.mark.slow), 40])
def test_the_tuner_finds_what_it_finds_for_the_twin(entry, step):
    def tune(module):
        tuner, data = Tuner(make_trainer(max_epochs=9)), Data(entry, 2)
        tuner.scale_batch_size(module, datamodule=data, max_trials=3)
        found = tuner.lr_find(module, datamodule=data, num_training=24, min_lr=1e-4, max_lr=0.05)
        return data.batch_size, found.results["lr"], found.results["loss"], found.suggestion()

    module, twin = built(entry), make_twin(entry)
    module.global_step, twin.lr, before = step, 0.0, weights(module)
    if not twin.automatic_optimization:
        with pytest.raises(ConfigError, match=r"BatchSizeFinder.*Tuner"):
            tune(module)
        return
    if not entry.constant_rate:
        pytest.skip("its own schedule would replace the rate that is found")
    for found, expected in zip(results := tune(module), tune(twin), strict=True):
        assert found == pytest.approx(expected)
    assert_same_weights(weights(module), before)
    (optimizer,) = module.named_optimizers.values()
    assert (module.global_step, optimizer.param_groups[0]["lr"]) == (step, results[-1])


def named_entry(name):
    return next(entry for entry in all_entries() if entry.name == name)


def module_for(entry: str, twin: bool) -> lightning.LightningModule:
    return make_twin(named_entry(entry)) if twin else named_entry(entry).module()


def data_for(entry: str) -> lightning.LightningDataModule:
    return Data(named_entry(entry))


@pytest.fixture
def stock_cli(entry, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    monkeypatch.setattr(os, "environ", dict(os.environ))  # it leaves its seed there

    def run(*callbacks, twin=False, **sections):
        trainer = {"accelerator": "cpu", "max_epochs": 3, "log_every_n_steps": 1}
        trainer |= {"enable_checkpointing": False, "enable_progress_bar": False}
        config = {
            "model": spec(f"{__name__}.module_for", entry=entry.name, twin=twin),
            "data": spec(f"{__name__}.data_for", entry=entry.name),
            "trainer": {**trainer, "logger": spec(f"{__name__}.Rows"), "callbacks": [*callbacks]},
        }
        return LightningCLI(
            args={"subcommand": "fit", "fit": config | sections}, save_config_callback=None
        )

    return run


def test_a_stock_cli_trains_it_as_its_twin(entry, stock_cli):
    sections = {}
    if is_honoured(entry, FEATURES["own optimizer"]):
        sections["optimizer"] = spec("torch.optim.SGD", lr=0.01, momentum=0.9)
        sections["lr_scheduler"] = spec("torch.optim.lr_scheduler.StepLR", step_size=1)
    ours, theirs = stock_cli(**sections), stock_cli(twin=True, **sections)
    assert_same_weights(weights(ours.model), weights(theirs.model.inner), atol=1e-5)
    for name in ("loss", "val_loss"):
        logged, expected = (each.trainer.logger.rows[name] for each in (ours, theirs))
        assert expected
        assert logged == pytest.approx(expected, rel=1e-4)


def test_a_recipe_from_a_stock_clis_configuration_reaches_its_target(entry, stock_cli):
    monitor = spec("LearningRateMonitor", logging_interval="step")
    cli = stock_cli(spec("torchport.RecipeCallback", recipe=entry.recipe_text()), monitor)
    assert_recipe_is_met(cli.model, find_callback(cli.trainer, torchport.RecipeCallback))
    assert len(set(cli.trainer.logger.rates[0].values())) == 3  # one for each epoch


def reloaded(entry, trainer):
    """By `load_from_checkpoint`, given only the arguments that are not plain data."""
    trainer.save_checkpoint("saved.ckpt")
    unsaved = torch.load("saved.ckpt")["torchport"].get("unsaved_arguments", ())
    fresh = entry.module()
    objects = {name: getattr(fresh, name) for name in unsaved}
    return type(fresh).load_from_checkpoint("saved.ckpt", weights_only=True, **objects)


def test_loaded_from_a_checkpoint_it_trains_on_as_its_twin_does(entry):
    first, inner = entry.module(), built(entry)
    module = reloaded(entry, fit(entry, first, Feature(), max_epochs=2))
    inner.load_state_dict(first.state_dict())
    inner.global_step = 8
    twin = make_twin(entry, inner)
    fit(entry, module, Feature(), max_epochs=-1, max_steps=12)
    fit(entry, twin, Feature(), max_epochs=1)
    assert module.global_step == 12
    assert_same_weights(weights(module), weights(inner), atol=1e-5)


def test_loaded_from_a_checkpoint_it_keeps_a_recipes_masks(entry):
    recipe = entry.recipe()
    module = reloaded(entry, fit(entry, entry.module(), Feature(), recipe))
    before = weights(module)
    fit(entry, module, Feature(), max_epochs=-1, max_steps=14)
    assert any(not torch.equal(before[name], now) for name, now in weights(module).items())
    assert_recipe_is_met(module, recipe)


def test_an_engines_faster_route_gives_the_same_bits(entry):
    direct, by_lightning, modes = entry.open(dropout=0.2), entry.open(dropout=0.2), set()
    watch = LambdaCallback(on_train_batch_end=lambda _, m, *__: modes.add(m.automatic_optimization))
    direct.train(entry.input_fn(), max_steps=9, hooks=[entry.recipe()])
    by_lightning.train(entry.input_fn(), max_steps=9, hooks=[entry.recipe(), watch])
    assert modes == {built(entry).automatic_optimization}
    assert_same_weights(weights(direct.module), weights(by_lightning.module))
