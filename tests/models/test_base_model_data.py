"""A BaseModel's ragged features, and its own datasets under other loops than its `fit`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchport
from tests.front_ends.modules import Base, X, Y
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from torchport.runtime import Engine
from torchport_compat.errors import ConfigError, TorchportWarning

TAGS = [[1, 2, 3], [4], [], [2, 2], [0, 4]]
SUMS = np.float32([6, 4, 0, 4, 4])
ROWS = [{"tags": np.array(tags, int), "sum": s} for tags, s in zip(TAGS, SUMS, strict=True)]


class Bag(torchport.BaseModel):
    input_spec = {"tags": {"shape": [None, None], "type": torch.int64}}

    def _build(self, **config):
        self.values = nn.Parameter(torch.arange(5.0) + 1)

    def _model(self, inputs, mode, **config):
        return {"sum": torch.stack([self.values[tags].sum() for tags in inputs["tags"]])}

    def _loss(self, outputs, inputs, **config):
        return F.mse_loss(outputs["sum"], inputs["sum"])

    def _metrics(self, outputs, inputs, **config):
        return {"excess": outputs["sum"] - inputs["sum"]}


def collate(rows):
    tags = [torch.from_numpy(row["tags"]) for row in rows]
    return {"tags": tags, "sum": torch.tensor([row["sum"] for row in rows])}


FORMS = {
    "lists": {"tags": TAGS, "sum": SUMS},
    "tensors": {"tags": [torch.tensor(tags, dtype=torch.int32) for tags in TAGS], "sum": SUMS},
    "examples": ROWS,
    "stream": lambda: iter(ROWS),
    "loader": DataLoader(ROWS, 2, collate_fn=collate),
}


@pytest.mark.parametrize("form", FORMS)
def test_ragged_features_reach_the_model_whole(form):
    data = dict.fromkeys(["training", "test"], FORMS[form])
    model = Bag(data, batch_size=2, eval_batch_size=2, learning_rate=0.1)
    assert model.evaluate("test") == {"excess": pytest.approx(8 / 5)}  # one for each tag
    assert model.predict({"tags": TAGS}, "sum", batch=True).tolist() == [9, 5, 0, 6, 6]
    by_hand = Bag(learning_rate=0.1)
    for batch in map(collate, (ROWS[:2], ROWS[2:4])):
        by_hand.zero_grad()
        by_hand.compute_losses(batch)["loss"].backward()
        by_hand.named_optimizers["loss"].step()
    model.fit(2)
    assert_same_weights(model, by_hand, atol=1e-6)


@pytest.mark.parametrize(
    ("tags", "message"),
    [([[[1]], [[1], [2]]], r"declares \[None, None\]"), ([[1], [0.5, 1]], "declares torch.int64")],
)
def test_each_row_is_held_to_the_spec(tags, message):
    with pytest.raises(ConfigError, match=message):
        Bag({"test": {"tags": tags}}, batch_size=1, learning_rate=0.1)


def with_data(kind=Base, *names):
    torch.manual_seed(0)
    data = {name: {"x": X[:27], "y": Y[:27]} for name in names}
    return kind(
        {"training": {"x": X, "y": Y}, **data}, batch_size=8, eval_batch_size=8, learning_rate=0.01
    )


def test_a_stock_trainer_validates_and_tests_on_its_datasets():
    model, trainer = with_data(Base, "validation", "test"), make_trainer(max_epochs=1)
    trainer.fit(model)
    loss = F.cross_entropy(model.net(X[:27]), Y[:27]).item()
    assert trainer.callback_metrics["val_loss"].item() == pytest.approx(loss)
    assert model.evaluate("validation") == {
        "accuracy": pytest.approx(trainer.callback_metrics["val_accuracy"].item())
    }
    assert trainer.test(model, verbose=False)[0]["test_loss"] == pytest.approx(loss)


def test_without_validation_data_a_stock_trainer_only_trains():
    model, trainer = with_data(), make_trainer(max_epochs=1)
    trainer.fit(model)
    assert (model.global_step, model.last_evaluation) == (4, {})
    with pytest.raises(ConfigError, match="no 'validation' dataset"):
        trainer.validate(model)


def test_outputs_that_the_loss_cannot_read_leave_the_metrics():
    class Lean(Base):
        def _model(self, inputs, mode, **config):
            outputs = super()._model(inputs, mode)
            return {**outputs, "extra": 0} if mode is torchport.Mode.TRAIN else outputs

        def _loss(self, outputs, inputs, **config):
            return super()._loss(outputs, inputs) + outputs["extra"]

    model = with_data(Lean, "validation")
    with pytest.warns(TorchportWarning, match="no val_loss.*extra"):
        (results,) = make_trainer().validate(model, verbose=False)
    assert list(results) == ["val_accuracy"]


def test_an_engine_does_not_shard_its_loader_twice():
    model = with_data()
    Engine(model, config={"devices": 2}).train(model.train_dataloader)
    assert model.global_step == 2
