import copy
import json
import logging

import lightning
import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.events import read_events
from tests.helpers.weights import assert_same_weights
from tests.models.digits import RECIPE, TEST, TRAINING, Digits, arrays, examples
from torchport import Mode
from torchport.data import replay
from torchport.runtime.distributed.collectives import gather_objects
from torchport_compat.errors import ConfigError


class Echo(torchport.BaseModel):
    """Notes what it is given. Its one metric is the batch's mean."""

    default_config = {"batch_size": 3, "learning_rate": 1.0}

    def _build(self, **config):
        self.w = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def _model(self, inputs, mode, **config):
        assert self.training == (mode == Mode.TRAIN)
        self.seen.append((mode, inputs["v"].tolist()))
        return {"v": inputs["v"]}

    def _loss(self, outputs, inputs, **config):
        return 1 * self.w

    def _metrics(self, outputs, inputs, **config):
        return {"mean": outputs["v"].mean(), "size": len(outputs["v"])}


class Indexed(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def refilled(rows):
    example = {"v": np.zeros(())}
    for row in rows:
        example["v"][()] = row["v"]
        yield example


KINDS = {
    "arrays": lambda rows: {"v": np.array([row["v"] for row in rows])},
    "list": list,
    "dataset": Indexed,
    "iterable dataset": Stream,
    "generator": refilled,
    "function": lambda rows: lambda: iter(rows),
    "unbatched loader": lambda rows: DataLoader(rows, batch_size=None),
}


def values(*numbers):
    return [{"v": float(number)} for number in numbers]


@pytest.mark.parametrize("towers", [1, 2])
def test_it_follows_tensorflows_rmsprop_curve(fixtures, towers):
    folder = fixtures / "models/base_model"
    recorded = json.loads((folder / "towers.json").read_text())[str(towers)]
    model, losses = Digits({"training": arrays(TRAINING)}, n_gpus=towers), Losses()
    model.load(folder / "model.ckpt-0")
    model.fit(20, hooks=[losses])
    np.testing.assert_allclose(losses.values, recorded["losses"], rtol=0, atol=1e-5)
    logits = model.predict(arrays(TEST), "logits", batch=True)  # with tower 0's batch norm
    np.testing.assert_allclose(logits, recorded["logits"], rtol=0, atol=1e-5)


def test_rmsprops_accumulator_starts_at_one():
    model = Echo({"training": values(0)}, learning_rate=0.5)
    model.fit(1)
    assert model.w.item() == pytest.approx(-0.5)  # from zero it would move 1.58


@pytest.mark.parametrize("kind", KINDS)
def test_training_data_repeats_before_it_is_batched(kind):
    model = Echo({"training": KINDS[kind](values(*range(4)))})
    model.fit(2)
    model.fit(3)
    batches = [[0, 1, 2], [3, 0, 1], [2, 3, 0], [1, 2, 3], [0, 1, 2]]
    assert model.seen == [(Mode.TRAIN, batch) for batch in batches]


@pytest.mark.parametrize("kind", ["arrays", "dataset", "generator"])
def test_each_tower_takes_every_nth_example_at_its_own_batch_size(kind):
    class Gather(lightning.Callback):
        def on_train_end(self, trainer, module):
            self.towers = gather_objects(trainer, [batch for _, batch in module.seen])

    data = {"training": KINDS[kind](values(*range(7))), "test": KINDS[kind](values(0, 0, 3))}
    model, gather = Echo(data, n_gpus=2, batch_size=2), Gather()
    model.fit(2, hooks=[gather])
    assert gather.towers == [[[0, 2], [4, 6]], [[1, 3], [5, 0]]]
    assert model.evaluate("test") == {"mean": 1, "size": 1}


@pytest.mark.parametrize("kind", ["arrays", "list"])
def test_declared_doubles_keep_their_precision(kind):
    class Precise(Echo):
        input_spec = {"v": {"shape": [None], "type": np.float64}}

    model = Precise({"test": KINDS[kind](values(0.1))})
    model.evaluate("test")
    assert model.seen == [(Mode.EVAL, [0.1])]


def test_accumulated_steps_are_never_short():
    model = Echo({"training": values(*range(3))}, run_config={"accumulate_grad_batches": 2})
    model.fit(2)
    assert len(model.seen) == 4


def test_a_loader_that_batches_is_taken_as_it_is():
    model = Echo({"training": DataLoader(values(*range(3)), batch_size=2)})
    model.fit(3)
    assert [batch for _, batch in model.seen] == [[0, 1], [2], [0, 1]]


def test_an_endless_generator_trains_past_what_can_be_kept(monkeypatch):
    monkeypatch.setattr(replay, "MAX_REPLAY_BYTES", 1500)
    model = Echo({"training": ({"v": float(n)} for n in range(10**9))})
    model.fit(3)
    model.fit(3)
    assert model.seen[-1] == (Mode.TRAIN, [15, 16, 17])
    with pytest.raises(ConfigError, match="Give a function"):
        model.evaluate("training")


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_weights_a_short_batch_and_skips_nan_per_metric(kind):
    model = Echo({"test": KINDS[kind](values(0, 2, 5, "nan", 7))}, eval_batch_size=2)
    assert model.evaluate("test") == {"mean": 3, "size": 9 / 5}
    assert model.evaluate("test", max_iterations=1, mute=True) == {"mean": 1, "size": 2}
    assert {mode for mode, _ in model.seen} == {Mode.EVAL}


def test_evaluation_takes_one_example_at_a_time_so_that_sizes_may_differ():
    ragged = [{"v": np.ones(2)}, {"v": np.zeros(3)}]
    assert Echo({"test": ragged}).evaluate("test")["mean"] == 0.5
    with pytest.raises(ConfigError, match="'v' cannot be batched"):
        Echo({"test": [{"v": np.ones(2)}, {"v": np.ones((2, 2))}]}, eval_batch_size=2).evaluate(
            "test"
        )


def test_validation_and_saving_follow_zero_based_iterations(tmp_path, caplog):
    model = Echo({"training": values(1), "validation": values(4)})
    with caplog.at_level(logging.INFO, "torchport"):
        model.fit(11, 4, tmp_path / "log", 3, tmp_path / "run/model.ckpt", 2)
    modes = "".join(mode[0] for mode, _ in model.seen)
    assert modes == "te" + "tttte" * 2 + "tt"
    assert {path.name for path in (tmp_path / "run").iterdir()} == {"model-7.ckpt", "model-10.ckpt"}
    events = read_events(tmp_path / "log")
    assert [(e.step, e.value) for e in events.Scalars("mean")] == [(0, 4), (4, 4), (8, 4)]
    assert [e.step for e in events.Scalars("loss")] == [0, 4, 8]
    assert "Iter    0: loss 0.0000, mean 4.0000" in caplog.text


def test_predict_takes_keys_and_batch():
    model, image = Digits(), arrays(TEST)["image"][:2]
    together = model.predict({"image": image, "note": "unused"}, batch=True)
    assert {key: value.shape for key, value in together.items()} == {
        "logits": (2, 10),
        "digit": (2,),
    }
    alone = model.predict({"image": image[1].tolist()}, keys="logits")
    np.testing.assert_allclose(alone, together["logits"][1], atol=1e-6)
    assert model.predict({"image": image[0]}, ["digit"]) == {"digit": together["digit"][0]}
    assert model.training


def test_data_shape_says_what_prediction_needs():
    class Labelled(Digits):
        input_spec = {**Digits.input_spec, "label": {"shape": [None], "type": "int64"}}

    image = {"image": arrays(0)["image"]}
    with pytest.raises(ConfigError, match="has no 'label'"):
        Labelled().predict(image)
    assert Labelled(data_shape={"image": [None, 1, 8, 8]}).predict(image, "digit").shape == ()


def test_configuration_does_not_leak_between_instances():
    class Configured(Echo):
        required_config_keys = ["depth"]
        default_config = {**Echo.default_config, "sizes": [1]}

    first = Configured({"training": values(0)}, depth=2, eval_batch_size=4, extra=True)
    first.config["sizes"].append(2)
    second = Configured(depth=3)
    assert second.config == {**Echo.default_config, "sizes": [1], "depth": 3, "eval_batch_size": 1}
    assert Configured.required_config_keys == ["depth"]
    with pytest.raises(ConfigError, match=r"entry 'depth'.*Did you mean 'dept'"):
        Configured(dept=2)


@pytest.mark.parametrize("n_gpus", [0, 1])
def test_it_runs_without_a_gpu_as_a_context_manager(n_gpus):
    data = {"training": examples(TRAINING), "test": examples(TRAINING)}
    with Digits(data, n_gpus, learning_rate=0.03) as model:
        model.eval()
        model.fit(100)
        assert model.evaluate("test")["accuracy"] > 0.9
    assert model.global_step == model.bn.num_batches_tracked == 100
    assert_same_weights(copy.deepcopy(model), model)


def test_lazy_layers_are_built_from_the_data():
    class Lazy(Digits):
        def _build(self, **config):
            super()._build(**config)
            self.fc = torch.nn.LazyLinear(10)

    model = Lazy({"training": arrays(TRAINING)})
    model.fit(2)
    assert (model.fc.in_features, model.bn.num_batches_tracked) == (64, 2)


def test_a_stock_trainer_takes_its_datasets(tmp_path):
    model = Digits({"training": arrays(TRAINING[:48]), "validation": examples(TEST)})
    twin = copy.deepcopy(model)
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, enable_progress_bar=False)
    trainer.fit(model, val_dataloaders=model.dataloader("validation"))
    twin.fit(12)
    assert_same_weights(model, twin)
    assert trainer.callback_metrics["val_accuracy"] == twin.evaluate("validation")["accuracy"]


def test_a_recipe_counts_epochs_by_the_data_and_the_export_is_pruned(tmp_path):
    model = Digits({"training": arrays(TRAINING)})
    model.fit(14, hooks=[torchport.RecipeCallback(RECIPE)])
    assert model.steps_per_epoch == 7
    assert (model.fc.weight == 0).float().mean() == pytest.approx(0.5, abs=0.005)
    session = onnxruntime.InferenceSession(model.export(tmp_path / "model.onnx").path)
    (logits,) = session.run(["logits"], {"image": arrays(TEST)["image"]})
    np.testing.assert_allclose(logits, model.predict(arrays(TEST), "logits", True), atol=1e-5)


def with_image(image):
    return Digits({"test": [{"image": image, "label": 0}]})


class Undeclared(Echo):
    default_config = {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Digits().train(1000), r"Call fit\(1000"),
        (lambda: Digits().train(iterations=5, output_dir="log"), r"Call fit\(5"),
        (lambda: Digits().fit(1), "no 'training' dataset"),
        (lambda: Echo({"test": values(0)}).evaluate("tests"), "Did you mean 'test'"),
        (lambda: Echo({"train": values(0)}), "Unknown dataset name 'train'.*'training'"),
        (lambda: Echo(values(0)), "dictionary of datasets"),
        (lambda: Undeclared({"test": values(0)}, batch_size=1), "entry 'learning_rate'"),
        (lambda: Echo({"test": values(0)}, batch_size=0), "batch_size must be"),
        (lambda: Echo(n_gpus=-1), "n_gpus must be"),
        (lambda: Echo(n_gpus=2, run_config={"devices": 3}), "n_gpus is 2"),
        (lambda: Echo({"test": []}), "test dataset is empty"),
        (lambda: Echo({"test": [(0, 1)]}), "must give dictionaries"),
        (lambda: Echo({"test": {"v": [1, 2], "w": [1]}}), r"one length.*'v': \[2\], 'w': \[1\]"),
        (lambda: Digits({"test": {"images": np.zeros(2)}}), "no 'image'.*Did you mean 'images'"),
        (lambda: with_image(np.zeros((8, 8, 1))), r"\[None, 8, 8, 1\].*\[None, 1, 8, 8\]"),
        (lambda: with_image(np.zeros((1, 8, 8), np.uint8)), "uint8.*float32"),
        (lambda: Digits().predict(arrays(TEST)), r"batch=False.*\[None, 23, 1, 8, 8\]"),
        (lambda: Digits().predict(arrays(0), "logit"), "Did you mean 'logits'"),
        (lambda: Digits(data_shape={"img": [None]}), "data_shape names 'img'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_the_three_methods_are_required():
    with pytest.raises(TypeError, match=r"_loss.*_metrics.*_model"):
        torchport.BaseModel()


def test_a_loaders_own_batches_take_the_declared_types():
    class Typed(Echo):
        input_spec = {"v": {"shape": [None], "type": torch.float32}}

    loader = DataLoader([{"v": 0.1}], 1)
    model = Typed({"training": loader})
    model.fit(1)
    model.evaluate("training")
    assert model.seen == [(mode, [float(np.float32(0.1))]) for mode in (Mode.TRAIN, Mode.EVAL)]


def test_the_runs_precision_outranks_the_declared_type():
    data, config = {"training": arrays(TRAINING)}, {"batch_size": 8, "learning_rate": 0.01}
    model = Digits(data, run_config={"precision": "64-true"}, **config)
    model.fit(2)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float64}
