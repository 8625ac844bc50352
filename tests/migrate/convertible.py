"""The factories that the tests of `torchport convert --model` name."""

import lightning
import torch
from torch import nn

import torchport
from tests.migrate import ports
from torchport.runtime import StepModule


class Regression(lightning.LightningModule):
    def __init__(self, decay=1.0, interval="step"):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.losses, self.decay, self.interval = ports.autoencoder(), [], decay, interval

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torchport.optim.create("AdamOptimizer", self.parameters(), **ports.ADAM[1])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


class Steps(StepModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses = ports.autoencoder(), []

    def get_network(self):
        return self.net

    def create_optimizers(self):
        return {"all": torchport.optim.create("AdamOptimizer", self.parameters(), **ports.ADAM[1])}

    def compute_losses(self, batch):
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.losses.append(loss.item())
        return {"all": loss}


def halved_each_step():
    return Regression(0.5)


def halved_each_epoch():
    return Regression(0.5, "epoch")


def twins():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def pruned_classifier():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 4))
    return torchport.ClassificationEstimatorModule(
        net, optimizer="GradientDescentOptimizer", optimizer_params={"learning_rate": 0.1}
    )
