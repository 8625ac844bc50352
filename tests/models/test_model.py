"""Model in Keras style."""

import copy
import json
import pickle
import shutil
from collections import namedtuple

import lightning
import numpy as np
import onnxruntime
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.helpers.weights import assert_same_weights
from tests.models.digits import IMAGES, LABELS, RECIPE, TRAINING, DigitsPort, arrays
from tests.models.nets import Events, Net, X, Y, compiled
from torchport import metrics
from torchport_compat.errors import ConfigError, TorchportWarning


class ThreeOutputs(torchport.Model):
    """The port of the model in `tools/record/model_fit_tf2.py`."""

    def __init__(self):
        super().__init__()
        self.body = torchport.nn.Dense(65, 12, kernel_regularizer=torchport.nn.L2(1e-3))
        self.digit, self.odd = nn.Linear(12, 10), nn.Linear(12, 1)

    def forward(self, pixels, ink):
        hidden = self.body(torch.cat([pixels, ink], 1)).relu()
        return (20 * self.digit(hidden)).softmax(-1), hidden, self.odd(hidden).sigmoid()


def two_inputs(rows):
    pixels, labels = IMAGES[rows].reshape(-1, 64), LABELS[rows]
    return [pixels, pixels.mean(1, keepdims=True)], {"output_1": labels, "output_3": labels % 2}


@pytest.mark.parametrize("style", ["dictionaries", "lists", "two processes"])
def test_fit_gives_keras_history_and_predictions(fixtures, style):
    folder, model = fixtures / "models/keras_fit", ThreeOutputs()
    for name, values in np.load(folder / "start.npz").items():
        name = name.replace("/kernel", ".weight").replace("/", ".")
        model.get_parameter(name).data.copy_(torch.from_numpy(values.T))
    (x, y), validation = two_inputs(slice(70)), two_inputs(slice(70, 111))
    arguments = [
        {"output_1": "sparse_categorical_crossentropy", "output_3": "binary_crossentropy"},
        {"output_3": 0.25},
        {"output_1": "acc", "output_3": ["acc", "mse", metrics.Recall()]},
    ]
    if style == "lists":
        *arguments, y = ([each.get(f"output_{n}") for n in (1, 2, 3)] for each in (*arguments, y))
    else:
        x = {"ink": x[1], "pixels": x[0]}
    devices = 2 if style == "two processes" else 1
    model.compile("adam", *arguments, learning_rate=0.01, session_cfg={"devices": devices})
    history = model.fit(x, y, 16 // devices, 4, shuffle=False, validation_data=validation)

    recorded = json.loads((folder / "history.json").read_text())
    assert list(history) == list(recorded)
    for name, values in recorded.items():
        np.testing.assert_allclose(history.history[name], values, rtol=0, atol=1e-5, err_msg=name)
    last = {name[4:]: values[-1] for name, values in recorded.items() if name.startswith("val_")}
    assert model.evaluate(*validation, batch_size=40) == pytest.approx(last, abs=1e-5)
    expected = np.load(folder / "predictions.npz").values()
    for got, wanted in zip(model.predict(validation[0]), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)


def batches():
    return list(zip(np.split(X, 5), np.split(Y, 5), strict=True))


DATASET = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
FORMS = {
    "tensors": lambda: (*DATASET.tensors, 8),
    "doubles": lambda: (X.astype(np.float64), Y.astype(np.float64), 8),
    "nested lists": lambda: (X.tolist(), Y.tolist(), 8),
    "lists of arrays": lambda: ([X], [Y], 8),
    "dictionaries": lambda: ({"x": X}, {"output_1": Y}, 8),
    "numbered inputs": lambda: ({"input_1": X}, Y, 8),
    "dataset": lambda: (DATASET, None, 8),
    "loader": lambda: (DataLoader(DATASET, 8), None, None),
    "list of batches": lambda: (batches(), None, None),
    "generator": lambda: (iter(batches()), None, None),
    "input_fn": lambda: (batches, None, None),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_data_gives_the_same_results(form):
    model, plain = compiled(), compiled()
    assert model.fit(*FORMS[form](), 2, shuffle=False) == plain.fit(X, Y, 8, 2, shuffle=False)
    assert model.evaluate(*FORMS[form]()) == plain.evaluate(X, Y, 8)
    x, _, batch_size = FORMS[form]()
    predicted = model.predict(x, batch_size)
    assert isinstance(predicted, np.ndarray)
    np.testing.assert_array_equal(predicted, plain.predict(X, 8))


Pair = namedtuple("Pair", "left right")


@pytest.mark.parametrize("container", [dict, Pair])
def test_outputs_take_the_names_that_forward_gives(container):
    class Named(Net):
        def forward(self, inputs):
            return container(left=self.fc(inputs["a"]), right=self.fc(inputs["b"])[:, 0])

    model, x = Named(), {"b": -X, "a": X}
    model.compile(loss={"right": "mse"}, loss_weights={"right": 2}, metrics=["mae", "mae", "acc"])
    predicted = model.predict(x)
    right = predicted["right"] if container is dict else predicted.right
    error = np.abs(right - Y)
    results = model.evaluate(x, Y)
    assert list(results) == ["loss", "right_loss", "right_mae", "right_mae_1", "right_acc"]
    assert results["loss"] == pytest.approx(2 * np.mean(error**2))
    assert results["right_mae"] == pytest.approx(error.mean())


def test_metrics_are_keyed_by_the_names_given():
    def top_score(y_true, y_pred):
        return y_pred.amax(-1)

    f1 = torchmetrics.F1Score("multiclass", num_classes=3)
    by_level = metrics.Precision([0.2, 0.4], name="by_level")
    model = compiled(metrics=["accuracy", "sce_acc", "mean_iou", "recall", top_score, f1, by_level])
    results, predicted = model.evaluate(X, Y, 7), model.predict(X)
    accuracy = pytest.approx((predicted.argmax(1) == Y).mean())
    assert results["accuracy"] == results["sce_acc"] == results["multiclass_f1_score"] == accuracy
    assert results["top_score"] == pytest.approx(predicted.max(1).mean())
    assert results["by_level"].shape == (2,)
    assert {"mean_iou", "recall"} < results.keys()
    assert model.state_dict().keys() == {"fc.weight", "fc.bias"}


def test_metrics_reset_each_epoch():
    model = compiled(metrics=[lambda y_true, y_pred: torch.tensor(float(model.global_step))])
    assert model.fit(X, Y, 20, 3)["lambda"] == [0.5, 2.5, 4.5]


def test_forward_is_given_training_and_lazy_layers_build_on_first_use():
    class Flagged(torchport.Model):
        def __init__(self):
            super().__init__()
            self.fc, self.norm, self.flags = nn.LazyLinear(3), nn.LazyBatchNorm1d(), set()

        def forward(self, x, training):
            self.flags.add(training)
            return self.norm(self.fc(x))

    model = Flagged()
    model.compile("sgd", nn.CrossEntropyLoss())
    model.fit(X, Y, 20)
    assert (model.flags, model.norm.num_batches_tracked) == ({True}, 2)
    for call in (lambda: model.evaluate(X, Y), lambda: model.predict(X)):
        model.flags.clear()
        call()
        assert model.flags == {False}
    assert not np.array_equal(Flagged().predict(X), Flagged().predict(X))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: {"optimizer": "GradientDescentOptimizer", "learning_rate": 0.5},
        lambda model: {"optimizer": "sgd", "optimizer_params": {"lr": lambda step: 0.5}},
        lambda model: {"optimizer": torch.optim.SGD(model.parameters(), 0.5)},
        lambda model: {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.5)},
    ],
)
def test_every_way_to_give_an_optimizer(optimizer):
    model = compiled()
    model.fit(X, Y)  # so that there is an old optimizer to replace
    twin = copy.deepcopy(model)
    model.compile(loss="ce", **optimizer(model))
    model.fit(X, Y, 40)
    nn.functional.cross_entropy(twin.fc(DATASET.tensors[0]), DATASET.tensors[1]).backward()
    torch.testing.assert_close(model.fc.weight, twin.fc.weight - 0.5 * twin.fc.weight.grad)


def test_hooks_see_their_own_phase():
    train, validation = Events(), Events()
    model = compiled(train_hooks=train, val_hooks=[validation])
    model.fit(X, Y, 20, 2, val_x=X[:5], val_y=Y[:5])
    assert train.seen == ["train"] * 4
    assert validation.seen == ["validation", "validated"] * 2
    model.evaluate(X, Y, 20)
    assert validation.seen[4:] == ["validation", "validation", "validated"]


@pytest.mark.parametrize("phase", ["train_hooks", "val_hooks"])
def test_lightnings_early_stopping_ends_the_fit(phase):
    model = compiled(**{phase: EarlyStopping("val_loss", min_delta=9, patience=2)})
    history = model.fit(X, Y, epochs=10, validation_split=0.25)
    assert len(history["val_loss"]) == 3
    assert history["val_loss"][-1] == model.evaluate(X[30:], Y[30:])["loss"]


def test_steps_per_epoch_cuts_endless_input():
    def endless():
        while True:
            yield from batches()

    model = compiled()
    history = model.fit(endless(), epochs=3, initial_epoch=1, steps_per_epoch=5)
    assert history == compiled().fit(X, Y, 8, 2, shuffle=False)


def test_checkpoint_dir_resumes_exactly(tmp_path):
    def start(folder):
        return compiled(0.3, checkpoint_dir=folder, train_hooks=torchport.RecipeCallback(RECIPE))

    unbroken = start(None)
    history = unbroken.fit(X, Y, 8, 3)
    start(tmp_path).fit(X, Y, 8, 1)
    start(tmp_path).fit(X, Y, 8, max_steps=7)
    resumed = start(tmp_path)
    assert resumed.fit(X, Y, 8, 2)["loss"][-1] == history["loss"][-1]
    assert_same_weights(resumed, unbroken)
    assert (resumed.fc.weight == 0).sum() >= 6

    serving = Net()
    serving.compile(checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(serving.predict(X), unbroken.predict(X))
    resumed.compile("sgd", "ce", checkpoint_dir=tmp_path)  # another optimizer, as for fine-tuning
    resumed.fit(X, Y, 8)
    assert resumed.global_step == 20


def test_save_load_and_pickle(tmp_path):
    model, other = compiled(), compiled()
    model.fit(X, Y)
    other.load(model.save(tmp_path / "model.ckpt"))
    history = pickle.loads(pickle.dumps(model)).fit(X, Y)
    assert other.fit(X, Y) == model.fit(X, Y) == history


def test_checkpoint_dir_may_hold_a_tensorflow_run(fixtures, tmp_path):
    folder = shutil.copytree(fixtures / "models/base_model", tmp_path / "run")
    model, rows = DigitsPort(), np.roll(TRAINING, -10 * 8)[:48]
    model.compile("rmsprop", nn.CrossEntropyLoss(), learning_rate=0.02, checkpoint_dir=folder)
    history = model.fit(*arrays(rows).values(), 8, 6, shuffle=False, steps_per_epoch=1)
    recorded = json.loads((folder / "towers.json").read_text())["1"]["losses"]
    np.testing.assert_allclose(history["loss"], recorded[10:16], rtol=0, atol=1e-5)
    assert model.global_step == 16


def test_a_stock_trainer_runs_its_hooks_and_logs_its_metrics(tmp_path):
    events = Events()
    model, twin, loader = compiled(train_hooks=events), compiled(), DataLoader(DATASET, 8)
    trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, enable_progress_bar=False)
    trainer.fit(model, loader, loader)
    history = twin.fit(loader, epochs=2, validation_data=loader)
    assert_same_weights(model, twin)
    assert events.seen.count("train") == 10
    for name in ("acc", "val_acc", "val_loss"):
        assert trainer.callback_metrics[name].item() == pytest.approx(history[name][-1])


def test_several_inputs_and_outputs_export_under_their_names(tmp_path):
    model, x = ThreeOutputs(), two_inputs(slice(5))[0]
    report = model.export(tmp_path / "model.onnx", two_inputs(slice(1))[0])
    assert list(report.outputs) == ["output_1", "output_2", "output_3"]
    exported = onnxruntime.InferenceSession(report.path).run(None, {"pixels": x[0], "ink": x[1]})
    for got, expected in zip(exported, model.predict(x), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


class Stateful(torchport.Model):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = torchport.nn.RNN(torchport.nn.GRUCell(1, 3), stateful=True)
        self.compile("adam", nn.CrossEntropyLoss(), **options)

    def forward(self, x):
        return self.rnn(x[..., None])


def test_a_stateful_rnn_keeps_its_order_and_resumes_with_its_states(tmp_path):
    unbroken = Stateful()
    unbroken.fit(X, Y, 8, 2, shuffle=False)
    Stateful(checkpoint_dir=tmp_path).fit(X, Y, 8)
    resumed = Stateful(checkpoint_dir=tmp_path)
    resumed.fit(X, Y, 8)
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.fit(X, Y, 16),
        lambda model: model.fit(X, Y, 8, validation_data=(X[:12], Y[:12])),
        lambda model: model.fit(DataLoader(DATASET, 8), validation_data=DataLoader(DATASET, 4)),
        lambda model: model.predict(X, 16),
    ],
)
def test_a_stateful_rnn_refuses_a_second_batch_size_before_any_step(call):
    model = Stateful()
    with pytest.raises(ConfigError, match="stateful RNN needs one batch size"):
        call(model)
    assert (model.global_step, model.rnn.states) == (0, None)


TWO, TARGETS = two_inputs(slice(8))
LOSSES = ["sce", None, "bce"]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"loss": {"output1": "sce"}}, {}, "loss names 'output1'.*Did you mean 'output_1'"),
        ({"loss_weights": {"main": 1}}, {}, "loss_weights names 'main'"),
        ({"metrics": {"main": "acc"}}, {}, "metrics names 'main'"),
        ({"loss": ["sce", "bce"]}, {}, "loss has length 2"),
        ({"loss_weights": [1, 2]}, {}, "loss_weights has length 2"),
        ({"metrics": [["acc"]]}, {}, "metrics has length 1"),
        ({"loss_weights": ["1"]}, {}, "must be numbers"),
        ({"loss": None}, {}, "No output has a loss"),
        ({"loss": "crossentropi"}, {}, "no loss named"),
        ({"metrics": ["acuracy"]}, {}, "Did you mean 'accuracy'"),
        ({"optimizer": None}, {}, "needs an optimizer"),
        ({"optimizer": "adamm"}, {}, "no optimizer called"),
        ({"optimizer": torch.optim.SGD(Net().parameters())}, {}, "none of this model's"),
        ({"train_hooks": [print]}, {}, "lightning.Callback"),
        ({}, {"y": {**TARGETS, "main": Y[:8]}}, "y names 'main'"),
        ({}, {"y": Y[:8]}, "1 target arrays"),
        ({}, {"y": None}, "output_1 has a loss but no targets"),
        ({}, {"y": [Y[:8], Y[:7]]}, "same number of rows"),
        ({}, {"y": [Y[:8], X[:8]]}, r"loss of output_3: Targets of shape \[8, 4\]"),
        ({}, {"x": {"pixels": TWO[0], "inc": TWO[1]}}, "Did you mean 'ink'"),
        ({}, {"x": TWO[0]}, "do not fit forward.*'ink'"),
        ({}, {"validation_data": (TWO, {"output_1": Y[:8]})}, "output_3 has a loss but no"),
        ({}, {"validation_data": (TWO, TARGETS, Y)}, "must be a pair"),
        ({}, {"epochs": 1, "steps_per_epoch": 2, "max_steps": 3}, "epochs or max_steps"),
        ({}, {"validation_split": 0.5, "val_x": TWO}, "Give one of"),
        ({}, {"validation_split": 0.99}, "leaves a part"),
        ({}, {"x": DataLoader(DATASET)}, "Leave y out"),
        ({}, {"x": DataLoader(DATASET), "y": None, "batch_size": 4}, "Leave batch_size out"),
        ({}, {"x": [(X, X, Y)], "y": None}, "has 3 parts"),
        ({}, {"x": iter([]), "y": None}, "no batches"),
    ],
)
def test_bad_input_is_named_before_any_training(options, arguments, message):
    def run():
        model.compile(**{"optimizer": "adam", "loss": LOSSES, **options})
        model.fit(**{"x": TWO, "y": TARGETS, **arguments})

    model = ThreeOutputs()
    with pytest.raises(ConfigError, match=message):
        run()
    assert model.global_step == 0


def test_metrics_of_an_output_without_a_loss_are_left_out_with_a_warning():
    model = ThreeOutputs()
    model.compile(loss=LOSSES, metrics=["acc", "mse", None])
    with pytest.warns(TorchportWarning, match="output_2 has no loss"):
        results = model.evaluate(TWO, TARGETS)
    assert list(results) == ["loss", "output_1_loss", "output_3_loss", "output_1_acc"]


def test_a_layer_cannot_hide_behind_a_method():
    with pytest.raises(ConfigError, match="method called 'average'"):
        Net().average = nn.AvgPool1d(2)
