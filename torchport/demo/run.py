"""The bundled run: SparseML's Estimator on the digits, stopped while it was pruning."""

import shutil
from pathlib import Path

from torch import Tensor, nn

from torchport import nn as tf_nn
from torchport.demo.digits import DATA
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath, atomic_folder
from torchport_compat.paths import as_path


class DigitsNet(nn.Module):
    """The bundled run's network, written by hand. It takes images of shape [batch, 1, 8, 8].

    Example:
        >>> DigitsNet()(torch.zeros(2, 1, 8, 8)).shape
        torch.Size([2, 10])
    """

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            tf_nn.Conv2d(1, 8, 3, padding="same", bias=False),
            tf_nn.BatchNorm2d(8, momentum=0.9),
            nn.ReLU(),
            tf_nn.Conv2d(8, 16, 3, stride=2, padding="same"),
            nn.ReLU(),
        )
        self.classifier = nn.Linear(256, 10)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.features(images).flatten(1))
        return logits


def copy_run(folder: StrPath) -> Path:
    """Copy the model directory, with its `recipe.yaml`, to a new folder.

    TensorFlow 1.15 trained it for 120 steps on the first 1,500 digits, in order and 50 at a time,
    with `MomentumOptimizer(learning_rate=0.05, momentum=0.9)`.

    Args:
        folder: A folder that does not exist yet, or is empty.

    Returns:
        That folder's path.

    Example:
        >>> (copy_run("tf_run") / "model.ckpt-120.meta").exists()
        True
    """
    target = as_path(folder)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ConfigError(f"{target} exists already. Choose a new folder.")
    with atomic_folder(target) as partial:
        for path in (DATA / "tf_run").iterdir():
            shutil.copyfile(path, partial / path.name)
    return target
