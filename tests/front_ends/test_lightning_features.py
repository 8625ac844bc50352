"""Each front end does what Lightning lets a plain module do."""

import sys
import warnings

import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.model_summary import summarize
from torch import nn

import torchport
from tests.front_ends.modules import CASES, NET, Base, Data, Keras, Net, X, Y, predictions, spec
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from torchport.runtime import Engine
from torchport_compat.errors import ConfigError, TorchportWarning

QUIET = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.ckpt"


def reloaded(kind, path, **arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchportWarning)
        return kind.load_from_checkpoint(path, weights_only=True, **arguments)


def stock_cli(monkeypatch, *classes, **config):
    monkeypatch.setattr(sys, "argv", ["main.py"])
    config["trainer"] = {**QUIET, "accelerator": "cpu", "max_steps": 4}
    options = {"save_config_callback": None, "seed_everything_default": False}
    return LightningCLI(*classes, args={"subcommand": "fit", "fit": config}, **options)


@pytest.mark.parametrize("by_engine", [False, True])
def test_a_checkpoint_holds_the_plain_arguments(case, by_engine, path):
    module, loader = case.make(), Data().train_dataloader()
    if by_engine:
        engine = Engine(module)
        engine.train(loader, steps=4)
        engine.save(path)
    else:
        trainer = make_trainer(max_steps=4)
        trainer.fit(module, loader)
        trainer.save_checkpoint(path)
    again = reloaded(case.kind, path, **case.objects())
    assert again.global_step == 4
    torch.testing.assert_close(predictions(again), predictions(module), rtol=0, atol=0)


def test_a_stock_cli_trains_it_and_its_checkpoint_needs_no_arguments(case, monkeypatch, path):
    cli = stock_cli(monkeypatch, model=case.config, data=spec(f"{Data.__module__}.Data"))
    assert cli.trainer.callback_metrics["val_loss"] > 0
    cli.trainer.save_checkpoint(path)
    again = reloaded(case.kind, path)
    assert again.global_step == 4
    torch.testing.assert_close(predictions(again), predictions(cli.model), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(torchport.ClassificationEstimatorModule, {"model": NET}), (Base, {"learning_rate": 0.1})],
)
def test_a_stock_cli_takes_the_class_itself(kind, arguments, monkeypatch, path):
    cli = stock_cli(monkeypatch, kind, Data, model=arguments)
    cli.trainer.save_checkpoint(path)
    torch.testing.assert_close(predictions(reloaded(kind, path)), predictions(cli.model))


@pytest.mark.parametrize("as_dictionary", [False, True])
def test_an_example_input_array_gives_a_summary_and_changes_no_weight(case, as_dictionary):
    shown, plain = case.make(), case.make()
    by_name = as_dictionary and case is not CASES["adanet"]  # whose features are one tensor
    example = {"x": X} if by_name else ({"x": X},) if case.kind is Base else X
    shown.example_input_array = example
    for module in (shown, plain):
        make_trainer(max_steps=4, enable_model_summary=True).fit(module, Data())
    assert_same_weights(shown, plain)
    assert [32, 3] in summarize(shown, max_depth=-1).out_sizes


def test_an_export_takes_a_base_models_example_input_array(tmp_path):
    module = CASES["base_model"].make()
    module.example_input_array = {"x": X}
    assert torchport.export_onnx(module, tmp_path / "m.onnx").inputs == {"x": ["batch", 4]}


@pytest.mark.parametrize("name", ["estimator", "model", "adanet"])
def test_dictionary_batches_equal_pairs(name):
    modules, results = [CASES[name].make(), CASES[name].make()], []
    for module, data in zip(modules, [Data(), Data(pairs=True)], strict=True):
        trainer = make_trainer(max_steps=4)
        trainer.fit(module, data)
        loss = trainer.callback_metrics["val_loss"]
        results.append((loss, trainer.predict(module, data.val_dataloader())))
    assert_same_weights(*modules)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_labels_under_another_key_need_label_key():
    module, batches = CASES["estimator"].make(), [{"x": X, "digit": Y}]
    with pytest.raises(ConfigError, match=r"has \['x', 'digit'\].*label_key"):
        torchport.Estimator(module).train(batches)
    module.label_key = "digit"
    estimator = torchport.Estimator(module)
    assert estimator.evaluate(batches) == estimator.evaluate([(X, Y)])


def test_a_feature_called_y_stays_a_feature_in_prediction():
    class Point(nn.Module):
        def forward(self, features):
            return features["x"] - features["y"]

    estimator = torchport.Estimator(torchport.EstimatorModule(Point()))
    (result,) = estimator.predict([{"x": torch.tensor([3.0]), "y": torch.tensor([1.0])}])
    assert result == {"net_outputs": 2}


def test_an_argument_that_could_not_be_saved_is_named(path):
    kind = torchport.ClassificationEstimatorModule
    Engine(kind(Net(), loss=nn.CrossEntropyLoss(label_smoothing=0.5))).save(path)
    with pytest.warns(TorchportWarning, match="does not hold the value of loss"):
        kind.load_from_checkpoint(path, model=Net())


def test_only_the_outermost_constructors_arguments_are_saved(path):
    class Own(torchport.ClassificationEstimatorModule):
        def __init__(self, scale, **params):
            super().__init__(Net(scale), optimizer="adam", **params)

    Engine(Own(2.0, class_type="multi")).save(path)
    again = reloaded(Own, path)
    assert (again.model.scale, again.class_type) == (2.0, "multi")


def test_hyperparameters_that_a_subclass_saves_reach_an_engines_checkpoint(path):
    class Own(Keras):
        def __init__(self, settings):
            super().__init__(settings["scale"])
            self.save_hyperparameters(settings)

    Engine(Own({"scale": 3.0})).save(path)
    assert reloaded(Own, path).net.scale == 3


def test_a_checkpoint_outlives_its_recipe_and_its_config_file(tmp_path, path):
    (recipe := tmp_path / "recipe.yaml").write_text(
        "modifiers: [!EpochRangeModifier {start_epoch: 0, end_epoch: 7}]"
    )
    (config := tmp_path / "config.yaml").write_text("lr: 0.25")
    kind, edflow = torchport.ClassificationEstimatorModule, CASES["edflow"].kind
    Engine(kind(Net(), recipe_path=recipe)).save(path)
    engine = Engine(edflow(config, Net()))
    engine.train(Data().train_dataloader(), steps=1)
    other = engine.save(tmp_path / "edflow.ckpt")
    recipe.unlink()
    config.unlink()
    assert reloaded(kind, path, model=Net()).recipe_callback.recipe.end_epoch == 7
    assert reloaded(edflow, other, model=Net()).config == {"lr": 0.25}


def test_a_model_comes_back_compiled(path):
    model = Keras(compiles=False)
    model.compile("sgd", "sce", metrics=["acc"], learning_rate=0.5)
    model.save(path)
    again = reloaded(Keras, path)
    assert again.evaluate(X, Y) == model.evaluate(X, Y)
    assert again.fit(X, Y, shuffle=False) == model.fit(X, Y, shuffle=False)
    assert_same_weights(again, model, atol=1e-7)

    model.compile(model_fn=lambda model, x, y: torchport.EstimatorSpec(-model(x)))
    model.save(path)
    with pytest.warns(TorchportWarning, match="trained with a model_fn"):
        Keras.load_from_checkpoint(path)
