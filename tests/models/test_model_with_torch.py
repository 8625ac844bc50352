"""A Model with parts that were not written for it: torch's, torchmetrics' and Lightning's."""

import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.helpers.weights import assert_same_weights
from tests.models.nets import X, Y, compiled
from torchport import metrics
from torchport_compat.errors import ConfigError, TorchportWarning


class Applies(torchport.Model):
    def __init__(self, function, **options):
        super().__init__()
        self.function = function
        self.compile(**options)

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_a_multiclass_torchmetric_takes_one_hot_targets_and_sequences(one_hot, shape):
    scores = np.eye(3, dtype=np.float32)[[0, 1, 2, 2]].reshape(*shape, 3) * 0.7 + 0.1
    y = np.reshape([0, 1, 2, 0], shape)
    accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
    model = Applies(nn.Identity(), loss="ce", metrics=[accuracy])
    assert model.evaluate(scores, np.eye(3)[y] if one_hot else y)["multiclass_accuracy"] == 0.75


def test_torchmetrics_take_a_vector_of_targets_for_a_column():
    given = [torchmetrics.AUROC("binary"), torchmetrics.MeanAbsoluteError()]
    model = Applies(nn.Identity(), loss="bce", metrics=given)
    results = model.evaluate([[0.1], [0.4], [0.35], [0.8]], [0.0, 0.0, 1.0, 1.0])
    assert results["binary_auroc"] == 0.75
    assert results["mean_absolute_error"] == pytest.approx(1.35 / 4)


def test_a_metric_collection_is_refused():
    with pytest.raises(ConfigError, match="as a list"):
        compiled(metrics=torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError()]))


def test_cross_entropy_as_a_metric_also_steps_back_to_the_logits():
    model = Applies(nn.Softmax(-1), loss="ce", metrics=["ce"])
    assert model.evaluate([[0.0, 200.0]], [0]) == {"loss": 200, "ce": 200}


@pytest.mark.parametrize("loss", ["ce", "sce", "bce"])
def test_logits_are_not_silently_taken_for_probabilities(loss):
    with pytest.warns(TorchportWarning, match=r"CrossEntropy\(from_logits=True\)"):
        Applies(nn.Identity(), loss=loss).evaluate(
            [[-1.0, 2.0]], [[1, 0]] if loss == "bce" else [0]
        )


def test_auc_does_not_guess_for_each_batch_whether_it_has_logits():
    logits, y = [[2.0], [-2.0], [0.3], [0.05]], [1, 0, 1, 0]
    loss = metrics.losses.BinaryCrossEntropy(from_logits=True)
    assert Applies(nn.Identity(), loss=loss, metrics=["auc"]).evaluate(logits, y, 1)["auc"] == 1
    with pytest.raises(ConfigError, match="from_logits"):
        Applies(nn.Identity(), loss=loss, metrics=[metrics.AUC()]).evaluate(logits, y)


@pytest.mark.parametrize("y", [[[0, 1]], [1], [[1.0]]])
def test_torchs_cross_entropy_takes_any_form_of_target(y):
    model = Applies(nn.Identity(), loss=nn.CrossEntropyLoss())
    assert model.evaluate([[0.0, 0.0]], y)["loss"] == pytest.approx(np.log(2))


def test_an_optimizers_class_takes_learning_rate():
    model = compiled(optimizer=torch.optim.SGD, learning_rate=0.5)
    twin = compiled(optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    assert model.fit(X, Y) == twin.fit(X, Y)
    assert_same_weights(model, twin)


def test_a_loaders_doubles_are_narrowed_unless_the_model_has_doubles():
    loader = DataLoader(list(zip(X.astype(float), Y, strict=True)), 32)
    assert compiled().fit(loader) == compiled().fit(X, Y, shuffle=False)
    assert compiled().double().predict(loader).dtype == np.float64


def test_a_second_input_that_was_taken_for_targets_is_named():
    class Sum(torchport.Model):
        def forward(self, a, b):
            return a + b

    with pytest.raises(ConfigError, match=r"do not fit forward\(a, b\)"):
        Sum().predict(TensorDataset(torch.ones(2), torch.ones(2)))


@pytest.mark.parametrize("steps", [None, 2, 3])
@pytest.mark.parametrize("where", ["train_hooks", "val_hooks"])
def test_lightnings_model_checkpoint_keeps_the_best_epoch(tmp_path, where, steps):
    keeper = ModelCheckpoint(tmp_path, monitor="val_loss")
    model, wrong = compiled(learning_rate=0.1, **{where: [keeper]}), (X, (Y + 1) % 3)
    losses = model.fit(X, Y, 8, 4, validation_data=wrong, steps_per_epoch=steps)["val_loss"]
    assert min(losses) < losses[-1]
    best = compiled()
    best.load(keeper.best_model_path)
    assert best.evaluate(*wrong)["loss"] == pytest.approx(min(losses))


@pytest.mark.parametrize("steps", [2, 11])
def test_early_stopping_counts_epochs_and_not_passes(steps):
    model, stopper = compiled(learning_rate=0.0), EarlyStopping("val_loss", patience=2)
    model.fit(X, Y, 8, 9, validation_data=(X, Y), steps_per_epoch=steps, hooks=[stopper])
    assert model.global_step == 3 * steps
