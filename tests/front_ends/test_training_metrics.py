"""The metrics of training batches are the same whether or not the run was stopped."""

import pytest
import torch
import torchmetrics

import torchport
from tests.front_ends.modules import Data, Keras, Net, X, Y
from tests.helpers.events import scalars
from tests.helpers.trainers import make_trainer

BATCHES = torchport.array_input_fn(X, Y, batch_size=4)


def classifier(logs_dir):
    torch.manual_seed(0)
    exact = torchmetrics.AUROC("multiclass", num_classes=3)  # its state is a list
    return torchport.ClassificationEstimatorModule(
        Net(),
        metrics={"accuracy": "accuracy", "auroc": exact},
        eval_every_n_steps=4,
        logs_dir=logs_dir,
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_an_estimators_window(devices, tmp_path):
    for name, stops in {"whole": [4], "resumed": [3, 4]}.items():
        for stop in stops:
            run = torchport.Estimator(
                classifier(tmp_path / name / "logs"), tmp_path / name, {"devices": devices}
            )
            run.train(BATCHES, max_steps=stop)
    whole = scalars(tmp_path / "whole/logs")
    assert whole.keys() == {"accuracy", "auroc"}
    assert scalars(tmp_path / "resumed/logs") == whole


def test_an_estimators_window_under_a_stock_trainer(tmp_path):
    loader = Data().train_dataloader()
    make_trainer(max_steps=4).fit(classifier(tmp_path / "whole"), loader)
    first = make_trainer(max_steps=3)
    first.fit(classifier(tmp_path / "resumed"), loader)
    first.save_checkpoint(path := tmp_path / "3.ckpt")
    make_trainer(max_steps=4).fit(classifier(tmp_path / "resumed"), loader, ckpt_path=path)
    assert scalars(tmp_path / "resumed", "auroc") == scalars(tmp_path / "whole", "auroc")


def test_a_models_epoch(tmp_path):
    def fit(folder, max_steps):
        torch.manual_seed(0)
        model = Keras(compiles=False)
        model.compile("adam", "sce", metrics=["acc"], checkpoint_dir=tmp_path / folder)
        return model.fit(X, Y, 4, shuffle=False, max_steps=max_steps)

    assert fit("resumed", 5) != (whole := fit("whole", 16))
    assert fit("resumed", 16) == whole
