from itertools import count, islice

import numpy as np
import onnxruntime
import pytest
import torch
import torchmetrics
from torch import nn

import torchport
from tests.helpers.events import scalars
from torchport import ClassificationEstimatorModule, Estimator, EstimatorModule, array_input_fn
from torchport_compat.errors import CheckpointError, ConfigError

X = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
INPUT = array_input_fn(X, Y, 8)


def classifier(**params):
    torch.manual_seed(0)
    return ClassificationEstimatorModule(nn.Linear(4, 3), **{"metrics": ["accuracy"], **params})


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(2)

    def forward(self, features):
        low, high = self.layer(features["a"] + features["b"]).unbind(1)
        return {"low": low, "high": high}


class Regressor(EstimatorModule):
    def create_loss(self, net_outputs, labels):
        return sum((net_outputs[key] - labels[key]).square().mean() for key in labels)

    def create_predictions(self, net_outputs):
        return {"span": net_outputs["high"] - net_outputs["low"], **net_outputs}

    def create_metrics(self):
        return {"low_mae": torchmetrics.MeanAbsoluteError()}

    def update_metrics(self, metrics, net_outputs, labels):
        metrics["low_mae"].update(net_outputs["low"], labels["low"])

    def create_optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def test_a_subclass_on_dictionaries_with_lazy_layers(tmp_path):
    features = {"a": X, "b": X * 0.5}
    input_fn = array_input_fn(features, {"low": X[:, 0], "high": X[:, 1] + 1}, 8)
    Estimator(Regressor(TwoHeads()), tmp_path).train(input_fn, steps=200)
    estimator = Estimator(Regressor(TwoHeads()), tmp_path)
    assert estimator.evaluate(input_fn) == pytest.approx(
        {"loss": 0, "low_mae": 0, "global_step": 200}, abs=1e-3
    )
    spans = [p["span"] for p in estimator.predict(array_input_fn(features), predict_keys=["span"])]
    np.testing.assert_allclose(spans, X[:, 1] + 1 - X[:, 0], atol=1e-2)
    report = estimator.export(tmp_path / "model.onnx", (features,))
    assert (list(report.inputs), list(report.outputs)) == (["a", "b"], ["span", "low", "high"])


@pytest.mark.parametrize("labels", [Y, Y[:, None].int(), np.eye(3)[Y], torch.eye(3)[Y].long()])
def test_labels_may_be_indices_or_one_hot(labels):
    module = classifier()
    results = Estimator(module).evaluate(array_input_fn(X, labels, 8))
    assert results["loss"] == pytest.approx(nn.functional.cross_entropy(module(X), Y).item())
    assert results["accuracy"] == pytest.approx((module(X).argmax(1) == Y).float().mean().item())


def test_regularizers_are_added_to_the_loss():
    plain, regularized = classifier(), classifier()
    torchport.nn.add_regularizers(regularized.model, weight=torchport.nn.L2(0.1))
    extra = (
        Estimator(regularized).evaluate(INPUT)["loss"] - Estimator(plain).evaluate(INPUT)["loss"]
    )
    assert extra == pytest.approx(0.1 * plain.model.weight.square().sum().item(), rel=1e-4)


@pytest.mark.parametrize(
    ("params", "activation"),
    [
        ({}, lambda logits: logits.softmax(-1)),
        ({"apply_softmax": True}, lambda logits: logits.softmax(-1)),
        ({"apply_softmax": False}, lambda logits: logits),
        ({"class_type": "single"}, lambda logits: logits.softmax(-1)),
        ({"class_type": "multi"}, torch.sigmoid),
    ],
)
def test_probabilities(params, activation):
    module = classifier(**params)
    (batch,) = Estimator(module).predict(array_input_fn(X), yield_single_examples=False)
    np.testing.assert_allclose(batch["probabilities"], activation(module(X)).detach(), atol=1e-6)


def test_prediction_is_lazy_and_leaves_the_mode_alone():
    estimator = Estimator(classifier())
    endless = estimator.predict(lambda: (X[:2] + i for i in count()), "net_outputs")
    assert [list(example) for example in islice(endless, 5)] == [["net_outputs"]] * 5
    assert estimator.module.training
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("own_folder", [False, True])
def test_training_metrics_cover_one_window_each(own_folder, tmp_path):
    logs = tmp_path / "logs" if own_folder else None
    module = classifier(
        optimizer_params={"learning_rate": 0.0}, eval_every_n_steps=2, logs_dir=logs
    )
    predicted = module(X).argmax(1)
    right, wrong = (X, predicted), (X, (predicted + 1) % 3)
    Estimator(module, tmp_path).train(lambda: [right, right, wrong, right, wrong, wrong])
    assert scalars(logs or tmp_path, "accuracy") == {2: 1.0, 4: 0.5, 6: 0.0}


def test_train_and_evaluate_changes_no_weight_of_training(tmp_path):
    estimator = Estimator(classifier(), tmp_path)
    results = estimator.train_and_evaluate(INPUT, INPUT, max_steps=7, eval_every_n_steps=3)
    assert results == Estimator(classifier()).train(INPUT, max_steps=7).evaluate(INPUT)
    assert list(scalars(tmp_path / "eval", "accuracy")) == [3, 6, 7]


def test_an_older_checkpoint_can_be_used_without_setting_the_run_back(tmp_path):
    estimator = Estimator(classifier(), tmp_path)
    assert estimator.latest_checkpoint() is None
    early, path = estimator.train(INPUT, steps=2).evaluate(INPUT), estimator.latest_checkpoint()
    first = next(estimator.predict(INPUT))["net_outputs"]
    estimator.train(INPUT, steps=3)
    assert estimator.evaluate(INPUT, checkpoint_path=path, name="early") == early
    assert list(scalars(tmp_path / "eval_early", "loss")) == [2]
    np.testing.assert_equal(
        next(estimator.predict(INPUT, checkpoint_path=path))["net_outputs"], first
    )
    report = estimator.export(tmp_path / "early.onnx", (X[:1],), checkpoint_path=path)
    (exported,) = onnxruntime.InferenceSession(report.path).run(
        ["net_outputs"], {"input": X.numpy()}
    )
    np.testing.assert_allclose(exported[0], first, atol=1e-6)
    assert estimator.train(INPUT, steps=1).module.global_step == 6


def test_an_evaluator_follows_the_folder(tmp_path):
    trainer, evaluator = Estimator(classifier(), tmp_path), Estimator(classifier(), tmp_path)
    for _ in range(2):
        assert trainer.train(INPUT, steps=2).evaluate(INPUT) == evaluator.evaluate(INPUT)


@pytest.mark.parametrize("name", ["AdagradOptimizer", "GradientDescentOptimizer", "SGD"])
def test_another_optimizer_can_evaluate_a_run_but_not_resume_it(name, tmp_path):
    expected = Estimator(classifier(), tmp_path).train(INPUT).evaluate(INPUT)
    other = classifier(optimizer=name, optimizer_params={"learning_rate": 0.1})
    estimator = Estimator(other, tmp_path)
    assert estimator.evaluate(INPUT) == expected
    with pytest.raises(CheckpointError, match="other optimizers"):
        estimator.train(INPUT)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: classifier(loss="mse"), "cross_entropy"),
        (lambda: classifier(metrics=["acuracy"]), "Did you mean 'accuracy'"),
        (lambda: classifier(optimizer="AdamOptimiser"), "AdamOptimizer"),
        (lambda: classifier(class_type="many"), "class_type"),
        (lambda: Estimator(nn.Linear(4, 3)), "ClassificationEstimatorModule"),
        (lambda: Estimator(classifier()).train(array_input_fn(X)), r"\(features, labels\)"),
        (lambda: Estimator(classifier()).train(array_input_fn(X, X)), "neither as one-hot"),
        (lambda: Estimator(classifier()).train(array_input_fn(X, Y - 100)), "from 0 to 2"),
        (lambda: Estimator(classifier()).train(array_input_fn(X, Y + 1)), "from 0 to 2"),
        (lambda: Estimator(classifier()).train(array_input_fn(X, Y / 2)), "one is 0.5"),
        (lambda: Estimator(classifier()).train(INPUT, 5), "steps="),
        (lambda: next(Estimator(classifier()).predict(INPUT, ["logits"])), "probabilities"),
        (lambda: Estimator(classifier()).evaluate(INPUT, name="../up"), "folder"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_metric_may_stand_alone_and_give_a_dictionary():
    recall = torchmetrics.ClasswiseWrapper(
        torchmetrics.Recall("multiclass", num_classes=2, average=None)
    )
    module = torchport.ClassificationEstimatorModule(nn.Identity(), metrics=recall)
    results = Estimator(module).evaluate([(torch.eye(2), torch.tensor([0, 0]))])
    assert results["multiclassrecall_0"] == 0.5
