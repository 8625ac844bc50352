"""Model in Estimator style."""

import numpy as np
import onnxruntime
import pytest

from tests.helpers.weights import assert_same_weights
from tests.models.digits import TEST, Digits, DigitsPort, arrays
from tests.models.nets import Events, Net, X, Y, compiled
from torchport import EstimatorSpec, metrics
from torchport_compat.errors import ConfigError, TorchportError

cross_entropy = metrics.get_loss("ce")


def with_model_fn(model_fn, model=None, **options):
    model = model or Net()
    model.compile(model_fn=model_fn, optimizer="adam", **options)
    return model


@pytest.mark.parametrize(("reuse", "devices"), [(True, 1), (False, 1), (True, 2)])
def test_it_trains_and_scores_as_keras_style_does(reuse, devices):
    reused = metrics.Recall(top_k=2, class_id=0)

    def model_fn(model, inputs, labels):
        outputs = model(inputs["half"] * 2)
        if labels is None:
            return EstimatorSpec(outputs)
        recall = reused if reuse else metrics.Recall(top_k=2, class_id=0)
        recall.update(outputs, labels["class"])
        scores = {"acc": outputs.argmax(1) == labels["class"], "recall": recall}
        return EstimatorSpec(outputs, cross_entropy(labels["class"], outputs), scores)

    model = with_model_fn(model_fn, session_cfg={"devices": devices})
    twin, data = compiled(metrics=["acc", reused]), ({"half": X / 2}, {"class": Y})
    history = model.fit(*data, 16 // devices, 2, shuffle=False, validation_data=data)
    expected = twin.fit(X, Y, 16, 2, shuffle=False, validation_data=(X, Y))
    assert history == {name: pytest.approx(values) for name, values in expected.items()}
    assert_same_weights(model, twin, atol=1e-6)
    assert model.evaluate(*data, 40) == pytest.approx(twin.evaluate(X, Y))
    np.testing.assert_allclose(model.predict(data[0]), twin.predict(X), atol=1e-6)


def test_its_hooks_run_and_its_listed_metrics_are_numbered():
    train, validation = Events(), Events()

    def model_fn(model, inputs, labels):
        loss = model(inputs).square().mean()
        return EstimatorSpec(None, loss, [2 * loss, 3.0], [train], validation)

    history = with_model_fn(model_fn).fit(X, batch_size=20, val_x=X[:4])
    assert (train.seen, validation.seen) == (["train"] * 2, ["validation", "validated"])
    assert (history["metric_1"], history["metric_2"]) == ([2 * history["loss"][0]], [3])


def test_a_call_within_it_is_given_training():
    class Flag(Net):
        def forward(self, x, training=None):
            return self.fc(x).sum() * 0 + training

    model = with_model_fn(lambda model, inputs, labels: EstimatorSpec(loss=model(inputs)), Flag())
    assert model.fit(X, val_x=X) == {"loss": [1], "val_loss": [0]}


def test_loading_from_tensorflow_and_exporting_go_through_it(fixtures, tmp_path):
    def model_fn(model, inputs, labels):
        return EstimatorSpec({"logits": model(inputs["flat"].unflatten(1, (1, 8, 8)))})

    folder, reference = fixtures / "models/base_model", Digits()
    reference.load(folder)
    expected = reference.predict(arrays(TEST), "logits", batch=True)
    model, x = DigitsPort(), {"flat": arrays(TEST)["image"].reshape(-1, 64)}
    model.compile(model_fn=model_fn)
    model.load(folder, x)
    np.testing.assert_array_equal(model.predict(x)["logits"], expected)
    session = onnxruntime.InferenceSession(model.export(tmp_path / "model.onnx", x).path)
    np.testing.assert_allclose(session.run(["logits"], x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model_fn", "options", "message"),
    [
        (lambda model, x, y: model(x), {}, "must return an EstimatorSpec"),
        (lambda model, x, y: EstimatorSpec(model(x)), {}, "loss of one number"),
        (lambda model, x, y: EstimatorSpec(), {"loss": "mse"}, "Leave them out"),
        ("model_fn", {}, "must be a function"),
    ],
)
def test_bad_input_is_named(model_fn, options, message):
    with pytest.raises(ConfigError, match=message):
        with_model_fn(model_fn, **options).fit(X, Y)


def test_one_that_needs_labels_to_predict_is_told_what_to_do():
    model = with_model_fn(lambda model, x, y: EstimatorSpec(model(x), cross_entropy(y, model(x))))
    with pytest.raises(TorchportError, match="labels is None"):
        model.predict(X)


@pytest.mark.parametrize("scale", [None, 2])
def test_one_that_needs_labels_predicts_if_its_outputs_are_the_models(scale):
    def model_fn(model, inputs, labels):
        outputs = model(inputs * 2)
        return EstimatorSpec(scale * outputs if scale else outputs, cross_entropy(labels, outputs))

    model = with_model_fn(model_fn)
    model.evaluate(X, Y)
    if scale:
        with pytest.raises(TorchportError, match="labels is None"):
            model.predict(X)
    else:
        np.testing.assert_array_equal(model.predict(X), compiled().predict(X * 2))
