import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn, tensor

from torchport import metrics
from torchport.metrics import get_loss, get_metric, keep_logits, losses
from torchport.metrics.names import metric_name
from torchport_compat.errors import ConfigError

SCORES = tensor([[0.7, 0.2, 0.1], [0.1, 0.5, 0.4], [0.3, 0.3, 0.4], [0.1, 0.8, 0.1]])
CLASSES = tensor([0, 1, 2, 0])
ONE_HOT = F.one_hot(CLASSES)

LOSS_NAMES = {
    "MeanSquaredError": "mse MSE mean_squared_error",
    "MeanAbsoluteError": "mae MAE mean_absolute_error",
    "MeanAbsolutePercentageError": "mape MAPE mean_absolute_percentage_error",
    "MeanSquaredLogError": "msle MSLE mean_squared_logarithmic_error MeanSquaredLogarithmicError",
    "KullbackLeiblerDivergence": "kld KLD kullback_leibler_divergence kl_divergence KLDivergence",
    "CosineProximity": "cosine cosine_proximity cosine_similarity",
    "Hinge": "hinge",
    "SquaredHinge": "square_hinge squared_hinge",
    "CategoricalHinge": "categorical_hinge",
    "LogCosh": "log_cosh logcosh",
    "Huber": "huber huber_loss",
    "Poisson": "poisson",
    "CategoricalCrossEntropy": "ce CE categorical_crossentropy CategoricalCrossentropy",
    "SparseCategoricalCrossEntropy": "sce sparse_categorical_crossentropy",
    "BinaryCrossEntropy": "bce BCE binary_crossentropy",
}
METRIC_NAMES = {
    "Accuracy": "",
    "BinaryAccuracy": "bce_acc bce_accuracy binary_accuracy",
    "CategoricalAccuracy": "ce_acc ce_accuracy categorical_accuracy",
    "SparseCategoricalAccuracy": "sce_acc sce_accuracy sparse_categorical_accuracy",
    "Precision": "precision",
    "Recall": "recall",
    "MeanIou": "mean_iou MeanIoU",
    "AUC": "auc",
}


@pytest.mark.parametrize(
    ("get", "home", "table"), [(get_loss, losses, LOSS_NAMES), (get_metric, metrics, METRIC_NAMES)]
)
def test_every_spelling(get, home, table):
    for class_name, spellings in table.items():
        for name in [class_name, *spellings.split()]:
            made = get(name)
            assert type(made) is getattr(home, class_name), name
            assert type(pickle.loads(pickle.dumps(made))) is type(made)


@pytest.mark.parametrize(
    ("loss", "y_true", "y_pred", "expected"),
    [
        ("ce", ONE_HOT, SCORES, 0.75),
        ("sce", CLASSES, SCORES, 0.75),
        ("ce", CLASSES[:, None].float(), SCORES, 0.75),
        ("bce", ONE_HOT, SCORES, 8 / 12),
        (nn.BCELoss(), ONE_HOT, SCORES, 8 / 12),
        ("mse", tensor([1, 0, 0, 1]), SCORES[:, :1], 0.75),
        ("bce", tensor([1, 0, 0, 1]), SCORES[:, 0], 0.75),
        (losses.BinaryCrossEntropy(from_logits=True), tensor([1, 0]), tensor([0.2, -0.2]), 1),
        (F.binary_cross_entropy_with_logits, tensor([1, 0]), tensor([0.2, -0.2]), 1),
        ("hinge", tensor([1, -1]), tensor([0.2, -0.2]), 1),
        (nn.CrossEntropyLoss(), CLASSES[None], SCORES.T[None], 0.75),
        (None, CLASSES, tensor([0, 1, 1, 1]), 0.5),
    ],
)
def test_acc_follows_the_shapes_and_the_loss(loss, y_true, y_pred, expected):
    assert get_metric("acc", loss=loss)(y_pred, y_true).item() == pytest.approx(expected)


def test_cross_entropies_take_probabilities_and_either_kind_of_target():
    expected = -SCORES[range(4), CLASSES].log().mean()
    for name, target in [("ce", ONE_HOT), ("ce", CLASSES), ("sce", CLASSES[:, None].float())]:
        torch.testing.assert_close(get_loss(name)(target, SCORES), expected)
    for kind in (losses.CategoricalCrossEntropy, losses.SparseCategoricalCrossEntropy):
        torch.testing.assert_close(kind(axis=1)(CLASSES[None], SCORES.T[None]), expected)
    for target in (ONE_HOT[None], CLASSES[None]):
        from_logits = losses.CategoricalCrossEntropy(from_logits=True)
        torch.testing.assert_close(from_logits(target, SCORES.log()[None]), expected)


def test_a_subclass_of_a_loss_is_the_mean_of_its_own_forward():
    class Doubled(losses.SparseCategoricalCrossEntropy):
        def forward(self, y_true, y_pred):
            return 2 * super().forward(y_true, y_pred)

    torch.testing.assert_close(Doubled()(CLASSES, SCORES), 2 * get_loss("sce")(CLASSES, SCORES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_bce_is_finite_at_certainty(dtype):
    certain = tensor([1.0, 0.0], dtype=dtype)
    assert get_loss("bce")(tensor([1, 0]), certain) == pytest.approx(0, abs=1e-6)
    assert 15 < get_loss("bce")(tensor([0, 1]), certain) < 16


def test_only_the_matching_activation_gives_up_its_logits():
    with keep_logits():
        outputs = [SCORES.softmax(0), F.sigmoid(SCORES)]
    for output in outputs:
        assert get_loss("ce")(ONE_HOT, output) == get_loss("ce")(ONE_HOT, output.clone())
    assert get_loss("bce")(ONE_HOT, outputs[0]) == get_loss("bce")(ONE_HOT, outputs[0].clone())


def test_other_peoples_losses_get_their_own_argument_order():
    class Signed(nn.Module):
        def forward(self, a, b):
            return a - b

    class SignedKeras(nn.Module):
        def forward(self, y_true, y_pred):
            return y_pred - y_true

    for loss in (Signed(), SignedKeras, lambda t, p: p - t, lambda logits, y: logits - y):
        assert get_loss(loss)(tensor([1.0]), tensor([3.0])) == 2
    for loss in (F.cross_entropy, nn.CrossEntropyLoss(), functools.partial(F.cross_entropy)):
        assert get_loss(loss)(CLASSES.int(), SCORES) == F.cross_entropy(SCORES, CLASSES)
    assert get_loss(nn.BCELoss())(tensor([1]), tensor([[0.5]])) == -tensor(0.5).log()


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss(), lambda y_true, y_pred: y_true - y_pred])
def test_a_vector_is_never_broadcast_against_a_column(loss):
    values = tensor([1.0, 2.0, 4.0])
    assert get_loss(loss)(values, values[:, None]).abs() == 0
    assert get_loss(loss)(values[:, None], values).abs() == 0


def test_a_function_that_gives_batch_means_is_weighted_by_batch_size():
    metric = get_metric(lambda y_true, y_pred: y_pred.mean())
    for batch in (tensor([0.0, 0.0]), tensor([3.0])):
        metric.update(batch, batch)
    assert metric.compute() == 1


def test_keras_method_names_take_targets_first():
    recall = metrics.Recall()
    recall.update_state([1, 1, 1, 1], [1, 0, 0, 0])
    assert copy.deepcopy(recall).result() == 0.25
    recall.reset_states()
    recall.update_state([1], [1])
    assert recall.result() == 1


def test_scores_and_class_indices_are_understood():
    assert metrics.Recall(class_id=0)(SCORES, CLASSES) == 0.5
    assert metrics.Precision(top_k=1)(SCORES.log(), CLASSES) == 0.75
    assert get_metric("mean_iou", num_classes=3)(SCORES, ONE_HOT) == pytest.approx(2 / 3)
    assert get_metric("mean_iou")(tensor([[0.9], [0.2]]), tensor([1, 0])) == 1


def test_result_keys():
    named = {
        "MSE": "MSE",
        "p": metrics.Precision(name="p"),
        "mean_iou": metrics.MeanIoU(2),
        "auc": metrics.AUC,
        "multiclass_f1_score": torchmetrics.F1Score("multiclass", num_classes=3),
        "l1_loss": functools.partial(F.l1_loss),
    }
    assert [metric_name(metric) for metric in named.values()] == list(named)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_loss("categorical_crossentopy"), "Did you mean 'categorical_crossentropy'"),
        (lambda: get_metric("precison"), "Did you mean 'precision'"),
        (lambda: get_loss(3), "A loss is a name"),
        (lambda: get_loss({"class_name": "Huber", "config": {"size": 1}}), "size"),
        (lambda: get_loss("mse")(CLASSES, SCORES), r"\[4\] do not match .* \[4, 3\]"),
        (lambda: get_loss("sce")(ONE_HOT, SCORES), "need class indices"),
        (lambda: get_loss("mse")(ONE_HOT, SCORES, torch.ones(3)), "one weight for each"),
        (lambda: metrics.Precision([0.5, 1.5]), "from 0 to 1"),
        (lambda: metrics.Precision(top_k=0), "1 or more"),
        (lambda: metrics.Precision(top_k=4)(SCORES, ONE_HOT), "only 3 classes"),
        (lambda: metrics.Recall(class_id=3)(SCORES, ONE_HOT), "there are 3 classes"),
        (lambda: metrics.Recall()(SCORES.log(), ONE_HOT), "sigmoid or a softmax"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_no_label_is_silently_ignored():
    with pytest.raises(IndexError):
        get_loss("sce")(tensor([0, 1, 2, -100]), SCORES)
