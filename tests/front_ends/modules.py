"""One small classifier as each front end, with a `scale` that shows if its arguments are lost."""

from collections.abc import Callable
from dataclasses import dataclass

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import torchport
from torchport import adanet

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


class Data(lightning.LightningDataModule):
    """Four training batches and two for validation, as dictionaries or as pairs."""

    def __init__(self, pairs: bool = False):
        super().__init__()
        self.rows = [(x, y) if pairs else {"x": x, "y": y} for x, y in zip(X, Y, strict=True)]

    def train_dataloader(self):
        return DataLoader(self.rows, 8)

    def val_dataloader(self):
        return DataLoader(self.rows[:11], 8)


class Net(nn.Module):
    def __init__(self, scale: float = 1.0):
        super().__init__()
        self.scale, self.out = scale, nn.Linear(4, 3)

    def forward(self, x):
        return self.out(x * self.scale)


class Base(torchport.BaseModel):
    input_spec = {"x": {"shape": [None, 4], "type": torch.float32}}
    default_config = {"scale": 1.0}

    def _build(self, scale, **config):
        self.net = Net(scale)

    def _model(self, inputs, mode, **config):
        return {"logits": self.net(inputs["x"])}

    def _loss(self, outputs, inputs, **config):
        return F.cross_entropy(outputs["logits"], inputs["y"])

    def _metrics(self, outputs, inputs, **config):
        return {"accuracy": outputs["logits"].argmax(1) == inputs["y"]}


class Keras(torchport.Model):
    def __init__(self, scale: float = 1.0, compiles: bool = True):
        super().__init__()
        self.net = Net(scale)
        if compiles:
            self.compile("adam", "sce", metrics=["acc"], learning_rate=0.01)

    def forward(self, x):
        return self.net(x).softmax(-1)


class Edflow(torchport.trainers.BaseTrainer):
    def make_losses(self, batch):
        return {"model": F.cross_entropy(self.model(batch["x"]), batch["y"])}


def sgd(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, 0.1)


def search(steps=4):
    generator = adanet.simple_dnn.Generator(optimizer=sgd, layer_size=4, seed=0)
    return adanet.Search(adanet.MultiClassHead(3), generator, steps, force_grow=True)


def spec(class_path, **init_args):
    """A class and its arguments, as LightningCLI reads them."""
    return {"class_path": class_path, "init_args": init_args}


@dataclass(frozen=True)
class Case:
    """A front end's class, what it is made with in Python, and the same as a configuration."""

    kind: type
    plain: dict
    config: dict
    objects: Callable = dict  # makes the arguments that a checkpoint cannot hold

    def make(self):
        torch.manual_seed(0)
        return self.kind(**self.plain, **self.objects())


NET = spec(f"{__name__}.Net", scale=5.0)
SEARCH = spec(
    "torchport.adanet.Search",
    head=spec("torchport.adanet.MultiClassHead", n_classes=3),
    subnetwork_generator=spec(
        "torchport.adanet.simple_dnn.Generator", optimizer=f"{__name__}.sgd", layer_size=4, seed=0
    ),
    max_iteration_steps=4,
    force_grow=True,
)
CASES = {
    "estimator": Case(
        torchport.ClassificationEstimatorModule,
        {"class_type": "multi", "metrics": ["accuracy"]},
        spec("torchport.ClassificationEstimatorModule", model=NET, multi_label=True),
        lambda: {"model": Net(5.0)},
    ),
    "base_model": Case(
        Base,
        {"learning_rate": 0.01, "scale": 5.0},
        {**spec(f"{__name__}.Base", learning_rate=0.01), "dict_kwargs": {"scale": 5.0}},
    ),
    "model": Case(Keras, {"scale": 5.0}, spec(f"{__name__}.Keras", scale=5.0)),
    "edflow": Case(
        Edflow,
        {"config": {"lr": 0.01}},
        spec(f"{__name__}.Edflow", config={"lr": 0.01}, model=NET),
        lambda: {"model": Net(5.0)},
    ),
    "adanet": Case(
        adanet.Iteration,
        {"seed": 3},
        spec("torchport.adanet.Iteration", search=SEARCH, seed=3),
        lambda: {"search": search()},
    ),
}


def predictions(module):
    """What the module predicts for `X`, through the path that an export takes."""
    features = {"x": X} if isinstance(module, torchport.BaseModel) else X
    with torch.no_grad():
        return module.eval().prediction_module()(features)
