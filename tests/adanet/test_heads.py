import numpy as np
import pytest
import torch

from torchport import adanet
from torchport_compat.errors import ConfigError

HEADS = {
    "regression": adanet.RegressionHead(2, "w"),
    "sum": adanet.RegressionHead(2, "w", loss_reduction="sum"),
    "mean": adanet.RegressionHead(2, "w", loss_reduction="mean"),
    "binary": adanet.BinaryClassHead("w"),
    "multi_class": adanet.MultiClassHead(4, "w"),
    "multi_label": adanet.MultiLabelHead(3, "w"),
    "multi": adanet.MultiHead(
        [adanet.BinaryClassHead("w", name="a"), adanet.RegressionHead(2, name="b")], [2.0, 0.5]
    ),
}


@pytest.fixture(scope="module")
def recorded(fixtures):
    with np.load(fixtures / "adanet/heads.npz") as file:
        return {name: torch.as_tensor(values) for name, values in file.items()}


def batches(recorded, name):
    for i in range(2):
        if name == "multi":
            labels = {"a": recorded["binary:labels"][i], "b": recorded["regression:labels"][i]}
        else:
            labels = recorded[f"{name}:labels"][i]
        yield recorded[f"{name}:logits"][i], labels, {"w": recorded["weights"][i]}


def under(recorded, prefix):
    return {key.removeprefix(prefix): v for key, v in recorded.items() if key.startswith(prefix)}


@pytest.mark.parametrize("name", HEADS)
def test_weighted_loss_predictions_and_metrics_match_tensorflow(recorded, name):
    head, data = HEADS[name], list(batches(recorded, name))
    losses = torch.stack([head.loss(*batch) for batch in data])
    torch.testing.assert_close(losses, recorded[f"{name}:loss"])
    torch.testing.assert_close(head.predictions(data[0][0]), under(recorded, f"{name}:prediction:"))
    metrics = head.create_metrics()
    for batch in data:
        for key, arguments in head.metric_inputs(*batch).items():
            metrics[key].update(*arguments)
    computed = {key: metric.compute() for key, metric in metrics.items()}
    torch.testing.assert_close(computed, under(recorded, f"{name}:metric:"))


@pytest.mark.parametrize("name", ["binary", "multi_class"])
def test_labels_and_weights_may_leave_out_their_last_axis(recorded, name):
    logits, labels, features = next(batches(recorded, name))
    loss = HEADS[name].loss(logits, labels[:, 0], {"w": features["w"][:, 0]})
    torch.testing.assert_close(loss, recorded[f"{name}:loss"][0])


def test_a_sequence_of_logits_is_a_batch_of_its_steps():
    logits, labels = torch.randn(2, 5, 3), torch.randint(3, (2, 5))
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    torch.testing.assert_close(adanet.MultiClassHead(3).loss(logits, labels), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: adanet.RegressionHead(4).loss(torch.ones(4, 4), torch.ones(4)), "shape .4, 4."),
        (lambda: adanet.MultiClassHead(3).loss(torch.ones(4, 3), torch.ones(4, 3)), "indices"),
        (lambda: adanet.MultiClassHead(3).loss(torch.ones(4, 2), torch.ones(4)), "3 outputs"),
        (lambda: adanet.MultiClassHead(3).check_labels(torch.tensor([1, 3])), "one is 3"),
        (lambda: adanet.MultiClassHead(3).check_labels(torch.tensor([0.5])), "one is 0.5"),
        (lambda: adanet.BinaryClassHead().check_labels(torch.tensor([-1, 1])), "one is -1"),
        (lambda: HEADS["binary"].loss(torch.ones(4, 1), torch.ones(4), {}), "weight_column"),
        (lambda: HEADS["multi"].loss(torch.ones(4, 3), {"a": torch.ones(4)}), "keys"),
        (lambda: adanet.MultiHead([adanet.BinaryClassHead()]), "name="),
        (lambda: adanet.MultiClassHead(1), "at least 2"),
        (lambda: adanet.RegressionHead(loss_reduction="meen"), "Did you mean 'mean'"),
    ],
)
def test_what_would_give_a_wrong_loss_is_refused(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_of_half_precision_do_not_round_the_labels(dtype):
    loss = adanet.RegressionHead().loss(torch.zeros(1, 1, dtype=dtype), torch.tensor([1001.0]))
    assert loss.item() == 1001**2
