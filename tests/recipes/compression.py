"""Running the cases that tools/record/compression_sparseml.py recorded from SparseML."""

from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.helpers.trainers import make_trainer
from tests.recipes.helpers import Watch
from tools.record import _compression_cases as cases
from torchport.recipes import RecipeCallback

RECORDED = np.load(Path(__file__).parents[1] / "fixtures/recipes/compression.npz")


class Student(lightning.LightningModule):
    """A LightningModule that knows nothing of torchport."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch, batch_idx):
        loss = cases.task_loss(self.net(batch[0]), batch[1])
        self.log("task_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", cases.task_loss(self.net(3 * batch[0]), batch[1]))

    def configure_optimizers(self):
        return cases.make_optimizer(self.parameters())


class Front(torchport.EstimatorModule):
    def create_loss(self, net_outputs, labels):
        return cases.task_loss(net_outputs, labels)


class BatchLosses(Watch):
    def __init__(self):
        super().__init__(None)

    def on_train_batch_end(self, trainer, pl_module, outputs, *_):
        self.seen.append(outputs["loss"].item())


def options(case):
    return {"teacher": cases.build(case.network, seed=1)} if "Distill" in case.recipe else {}


def loader(kind, batch_size=cases.BATCH_SIZE, **keywords):
    columns = map(torch.cat, zip(*cases.batches(kind), strict=True))
    return DataLoader(TensorDataset(*columns), batch_size, **keywords)


def front(case, recipe=None, **more):
    return Front(
        cases.build(case.network),
        optimizer=cases.make_optimizer,
        recipe_path=recipe or case.recipe,
        recipe_options=options(case) | more,
    )


def run_plain(case, *callbacks, recipe=None, validates=False, **keywords):
    """Train a plain module under a stock Trainer, and return its network and losses."""
    module, losses, data = Student(cases.build(case.network)), BatchLosses(), loader(case.network)
    callback = RecipeCallback(recipe or case.recipe, **options(case))
    fitting = make_trainer(callback, losses, *callbacks, max_epochs=case.epochs, **keywords)
    fitting.fit(module, data, data if validates else None)
    return module.net, losses.seen


def trained(recipe, net, data, epochs=1, **keywords):
    make_trainer(RecipeCallback(recipe, **keywords), max_epochs=epochs).fit(Student(net), data)
    return net


def assert_as_recorded(name, net, losses):
    np.testing.assert_allclose(
        losses,
        RECORDED[f"{name}/losses"],
        rtol=1e-9 if cases.dtype_of(type(net)) == torch.float64 else 1e-4,
    )
    for key, parameter in net.named_parameters():
        np.testing.assert_array_equal(parameter == 0, RECORDED[f"{name}/{key}"] == 0)
    outputs = net.eval()(cases.batches(type(net))[0][0])
    logits = outputs["logits"] if isinstance(outputs, dict) else outputs
    np.testing.assert_allclose(logits.detach(), RECORDED[f"{name}/logits"], atol=1e-3)
